// Writes upstream's tiny model of one architecture, with the helpers of upstream's own test. Only those are
// linked, so that its `common` library need not be built.
//
// Usage: writer             lists the models that upstream's test writes, as ARCHITECTURE-dense or -moe
//        writer NAME FILE   writes one
#define main upstream_main
#include "tests/test-llama-archs.cpp"
#undef main

static void write(llm_arch architecture, bool experts, const char* path) {
    tensor_data_params values = {.seed = 1, .stdev = 0.1f};
    // Upstream's own pool of weights takes longer to draw than the model takes to test.
    std::mt19937 random(values.seed);
    std::normal_distribution<float> normal(0, values.stdev);
    std::generate_n(std::back_inserter(g_normal_pool), 100003, [&] { return normal(random); });

    const gguf_context_ptr metadata = get_gguf_ctx(architecture, experts);
    llama_model_params parameters = llama_model_default_params();
    parameters.n_gpu_layers = 0;
    const llama_model_ptr model(
        llama_model_init_from_user(metadata.get(), set_tensor_data, &values, parameters));
    if (!model) exit(1);
    llama_model_save_to_file(model.get(), path);
}

int main(int count, char** arguments) {
    ggml_backend_load_all();
    for (const llm_arch architecture : llama_arch_all()) {
        const bool only_drafts = architecture == LLM_ARCH_EAGLE3 || architecture == LLM_ARCH_DFLASH ||
                                 architecture == LLM_ARCH_GEMMA4_ASSISTANT;
        if (only_drafts || !arch_supported(architecture) || !llama_arch_supports_save(architecture)) continue;
        for (const bool experts : {false, true}) {
            if (experts ? !moe_implemented(architecture) : moe_mandatory(architecture)) continue;
            const std::string name = llama_arch_name(architecture) + std::string(experts ? "-moe" : "-dense");
            if (count == 1) puts(name.c_str());
            if (count > 2 && name == arguments[1]) write(architecture, experts, arguments[2]);
        }
    }
}

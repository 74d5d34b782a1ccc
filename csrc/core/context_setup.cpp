// Making a Context.
#include <algorithm>
#include <cmath>

#include "core/context.hpp"
#include "core/hash.hpp"
#include "core/library.hpp"

namespace llama_actors {
namespace {

constexpr int max_cache_size = 1 << 24;
constexpr int max_batch_size = 1 << 14;
constexpr int max_draft_tokens = 32;

ggml_type cache_type(const std::string& name) {
    for (const ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q5_1,
                                 GGML_TYPE_Q5_0, GGML_TYPE_Q4_1, GGML_TYPE_Q4_0}) {
        if (name == ggml_type_name(type)) return type;
    }
    throw std::invalid_argument("no KV cache type is called " + name);
}

llama_rope_scaling_type rope_scaling(const std::optional<std::string>& name) {
    if (!name) return LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED;
    if (name == "none") return LLAMA_ROPE_SCALING_TYPE_NONE;
    if (name == "linear") return LLAMA_ROPE_SCALING_TYPE_LINEAR;
    if (name == "yarn") return LLAMA_ROPE_SCALING_TYPE_YARN;
    throw std::invalid_argument("rope scaling must be none, linear or yarn, not " + *name);
}

llama_context_params translate(const ContextParameters& p, bool has_spare) {
    require_range("cache_size", p.cache_size, 1, max_cache_size);
    const int most_sequences = static_cast<int>(llama_max_parallel_sequences()) - has_spare;
    require_range("the number of sequences", p.sequences, 1, most_sequences);
    require_range("the number of idle sequences", p.idle_sequences, 0, most_sequences - p.sequences);
    require_range("draft_tokens", p.draft_tokens, 0, max_draft_tokens);
    require_range("batch_size", p.batch_size, p.sequences + p.idle_sequences + p.draft_tokens + 1,
                  max_batch_size);
    require(p.batches || !p.draft_tokens, "drafts need a memory that can decode several sequences at once");
    require_range("threads", p.threads, 1, GGML_MAX_N_THREADS);
    require_range("the original context", p.rope_original_context, 0, max_cache_size);
    require(p.rope_factor == 0 || (p.rope_factor >= 1 && p.rope_factor <= 1024),
            "the rope factor must be from 1 to 1024");
    require(p.rope_base == 0 || (p.rope_base > 1 && std::isfinite(p.rope_base)),
            "the rope base must be above 1");

    llama_context_params native = llama_context_default_params();
    native.n_ctx = std::max(p.cache_size, p.batch_size);
    native.n_batch = native.n_ubatch = p.batch_size;
    native.n_seq_max = p.sequences + p.idle_sequences + has_spare;
    native.n_rs_seq = p.draft_tokens;
    native.n_outputs_max =
        std::clamp<int>(p.sequences * (1 + p.draft_tokens), native.n_seq_max, p.batch_size);
    native.n_outputs_max_per_seq = 1 + p.draft_tokens;
    native.n_threads = native.n_threads_batch = p.threads;
    native.pooling_type = LLAMA_POOLING_TYPE_NONE;
    native.type_k = cache_type(p.key_type);
    native.type_v = cache_type(p.value_type);
    native.flash_attn_type = flash_attention_type(p.flash_attention);
    native.rope_scaling_type = rope_scaling(p.rope_scaling);
    native.rope_freq_scale = p.rope_factor == 0 ? 0 : 1 / p.rope_factor;
    native.rope_freq_base = p.rope_base;
    native.yarn_orig_ctx = p.rope_original_context;
    native.kv_unified = true;
    native.swa_full = false;
    return native;
}

// All that decides how saved state is laid out. Which weights made it is for the caller to track.
std::string layout(const Model& model, const ContextParameters& p) {
    std::string text = model.description() + p.key_type + p.value_type;
    for (const int64_t number :
         {int64_t{LLAMA_STATE_SEQ_VERSION}, int64_t{llama_model_n_layer(model.get())},
          int64_t{llama_model_n_embd(model.get())}, int64_t{llama_model_n_head_kv(model.get())},
          int64_t{model.vocabulary_size()}, int64_t{p.flash_attention.value_or(true)}}) {
        text += std::to_string(number) + " ";
    }
    return text;
}

}  // namespace

Context::Context(std::shared_ptr<Model> model, const ContextParameters& parameters,
                 std::shared_ptr<Model> drafter) {
    require(model && model->has_weights(), "a context needs a model with weights");
    llama_model* weights = model->get();
    if (llama_model_has_encoder(weights) || !llama_model_has_decoder(weights) ||
        llama_model_is_diffusion(weights)) {
        throw NativeError("only decoder-only models can generate text");
    }
    const llama_context_params native = translate(parameters, parameters.rewinds);
    LogCapture log;
    target_.emplace(model, native, parameters.own_kernels);
    if (!llama_get_causal_attn(target_->get())) throw NativeError("this model does not generate text");

    std::vector<llama_adapter_lora*> adapters;
    std::vector<float> scales;
    for (const auto& [path, scale] : parameters.adapters) {
        require(std::isfinite(scale), "an adapter's scale must be finite");
        adapters.push_back(adapters_.emplace_back(model->load_adapter(path)).get());
        scales.push_back(scale);
    }
    if (llama_set_adapters_lora(target_->get(), adapters.data(), adapters.size(), scales.data())) {
        throw NativeError("llama.cpp cannot apply the adapters");
    }
    if (drafter) drafter_ = make_drafter({drafter, *target_, native, parameters.own_kernels});

    opening_log_ = std::move(log.lines);
    recurrent_ = model->recurrent();
    rewinds_ = parameters.rewinds;
    batches_ = parameters.batches;
    max_drafts_ = recurrent_ ? static_cast<int>(llama_n_rs_seq(target_->get())) : parameters.draft_tokens;
    if (drafter) max_drafts_ = std::min(max_drafts_, drafter_->max_drafts());
    fingerprint_ =
        hash(layout(*model, parameters) + (drafter ? drafter_->kind() + layout(*drafter, parameters) : ""));
    most_entries_ = parameters.sequences;
    samplers_.resize(parameters.sequences + parameters.idle_sequences);
    lengths_.resize(native.n_seq_max);
    tiles_.resize(native.n_seq_max);
}

}  // namespace llama_actors

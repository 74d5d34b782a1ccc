// Runs small graphs through ggml's scheduler, as llama.cpp does, with our kernels and without.
#include <ggml-cpp.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/checks.hpp"
#include "core/own_kernels.hpp"

namespace llama_actors {
namespace {

constexpr int head_size = 64, kv_heads = 2, heads = 6, slices = 2, columns = 256;
constexpr size_t most_nodes = 32;
// On Arm, ggml adds products up in halves. A feature that is misread moves some output much further.
constexpr float tolerance = 0.02f;

ggml_backend_ptr cpu_with_one_thread() {
    ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    const auto registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu.get()));
    if (void* set_threads = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads")) {
        reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(cpu.get(), 1);
    }
    return cpu;
}

void fill(ggml_tensor* tensor, auto value_at) {
    std::vector<float> values(ggml_nelements(tensor));
    for (size_t i = 0; i < values.size(); ++i) values[i] = value_at(i);
    ggml_quantize_chunk(tensor->type, values.data(), tensor->data, 0, ggml_nrows(tensor), tensor->ne[0],
                        nullptr);
}

// The outputs of plain attention, of attention with every feature, and of a linear layer.
std::vector<float> compute(ggml_type type, int tokens, OwnKernels* own) {
    const ggml_backend_ptr cpu = cpu_with_one_thread();
    const size_t size = most_nodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(most_nodes, false);
    const ggml_context_ptr owned(ggml_init({size, nullptr, /*no_alloc=*/true}));
    ggml_context* context = owned.get();

    ggml_tensor* queries = ggml_new_tensor_4d(context, GGML_TYPE_F32, head_size, tokens, heads, slices);
    ggml_tensor* keys = ggml_new_tensor_4d(context, type, head_size, columns, kv_heads, slices);
    ggml_tensor* values = ggml_dup_tensor(context, keys);
    ggml_tensor* mask = ggml_new_tensor_4d(context, GGML_TYPE_F16, columns, tokens, 1, slices);
    ggml_tensor* cells = ggml_new_tensor_2d(context, GGML_TYPE_I32, columns, slices);
    ggml_tensor* sinks = ggml_new_tensor_1d(context, GGML_TYPE_F32, heads);
    ggml_tensor* weights = ggml_new_tensor_2d(context, type, head_size, kernels::tile);
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context, cpu.get()));
    if (!buffer) throw NativeError("there is no memory to check the kernels in");

    std::minstd_rand random;
    // ggml rounds queries to the type that they are multiplied with. These lose nothing by that.
    const auto exact = [&](size_t i) {
        return (i % 32 ? static_cast<int>(random() % 255) - 127 : 127) / 64.0f;
    };
    for (ggml_tensor* tensor : {queries, keys, values, sinks}) fill(tensor, exact);
    fill(weights, [&](size_t i) { return exact(i) / 16; });
    fill(mask, [&](size_t) { return random() % 16 ? -INFINITY : random() % 3 * -0.5f; });
    std::generate_n(static_cast<int32_t*>(cells->data), columns * slices, [&] { return random() % columns; });

    const auto shared = [&](ggml_tensor* cache) {
        return ggml_view_3d(context, cache, head_size, columns, kv_heads, cache->nb[1], cache->nb[2], 0);
    };
    ggml_tensor* results[] = {
        ggml_flash_attn_ext(context, queries, keys, values, mask, 0.1f, 0, 0),
        ggml_flash_attn_ext_rows(context, queries, shared(keys), shared(values), mask, cells, 0.15f, 0, 2),
        ggml_mul_mat(context, weights, queries)};
    ggml_flash_attn_ext_add_sinks(results[1], sinks);
    ggml_cgraph* graph = ggml_new_graph_custom(context, most_nodes, false);
    for (ggml_tensor* result : results) {
        ggml_set_output(result);
        ggml_build_forward_expand(graph, result);
    }
    ggml_backend_t backend = cpu.get();
    const ggml_backend_sched_ptr scheduler(
        ggml_backend_sched_new(&backend, nullptr, 1, most_nodes, false, false));
    if (own) ggml_backend_sched_set_eval_callback(scheduler.get(), OwnKernels::visit, own);
    if (ggml_backend_sched_graph_compute(scheduler.get(), graph) != GGML_STATUS_SUCCESS) {
        throw NativeError("ggml could not run the check");
    }
    std::vector<float> outputs;
    for (const ggml_tensor* result : results) {
        std::copy_n(static_cast<const float*>(result->data), ggml_nelements(result),
                    std::back_inserter(outputs));
    }
    return outputs;
}

}  // namespace

void check(kernels::KernelSet set) {
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
        for (const int tokens : {1, 3}) {
            OwnKernels own(set, 2);
            const std::vector<float> ours = compute(type, tokens, &own),
                                     theirs = compute(type, tokens, nullptr);
            if (own.counts().attention != 2)
                throw NativeError("this llama.cpp does not let a kernel be replaced");
            if (!std::ranges::equal(ours, theirs,
                                    [](float a, float b) { return std::abs(a - b) <= tolerance; })) {
                throw NativeError(std::string("the ") + set.name + " kernels disagree with llama.cpp's on " +
                                  ggml_type_name(type));
            }
        }
    }
}

kernels::KernelSet checked_kernels() {
    static const kernels::KernelSet checked = [] {
        const std::vector<kernels::KernelSet> usable = kernels::usable();
        if (usable.empty()) throw NativeError("this CPU has none of AVX2, AVX-512 and NEON");
        check(usable.front());
        return usable.front();
    }();
    return checked;
}

}  // namespace llama_actors

#include "core/own_kernels.hpp"

#include <ggml-backend.h>

#include <algorithm>
#include <cstring>
#include <span>

namespace llama_actors {
namespace {

enum Source { queries, keys, values, mask, sinks, cells, source_count };

struct FlashParameters {
    float scale, alibi_bias, softcap;
    int32_t precision, most_cells;  // Hints, which a kernel in floats that skips hidden cells has no use for.
};

// Stands in for the mask of every token where there is none, as in an image's encoder.
ggml_fp16_t hides_nothing[1 << 16];

// Beside a GPU, the CPU computes in host memory that the GPU's backend has allocated.
bool belongs_to_cpu(const ggml_tensor* tensor) {
    if (!tensor->buffer || !ggml_backend_buffer_is_host(tensor->buffer)) return false;
    const auto type = ggml_backend_buffer_get_type(tensor->buffer);
    const auto device = ggml_backend_buft_get_device(type);
    return !device || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ||
           type != ggml_backend_dev_buffer_type(device);
}

bool has_rows_of(const ggml_tensor* tensor, ggml_type type) {
    return tensor && tensor->type == type && tensor->nb[0] == ggml_type_size(type);
}

bool is_readable(const ggml_tensor* tensor) {
    return has_rows_of(tensor, GGML_TYPE_F16) || has_rows_of(tensor, GGML_TYPE_Q8_0);
}

kernels::Format format_of(const ggml_tensor* tensor) {
    return tensor->type == GGML_TYPE_F16 ? kernels::Format::f16 : kernels::Format::q8_0;
}

// Anything that a later ggml adds to an op would be ignored, so it has to be absent.
bool all_zero(const auto& array, size_t first) {
    return std::ranges::none_of(std::span(array).subspan(first), std::identity());
}

// Weights that ggml has repacked are not in host memory. The first parameter only asks for precision.
bool is_linear(const ggml_tensor* node) {
    const ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    return is_readable(weights) && ggml_is_matrix(weights) && weights->ne[0] % 32 == 0 &&
           weights->ne[1] % kernels::tile == 0 && belongs_to_cpu(weights) && !weights->extra &&
           inputs->type == GGML_TYPE_F32 && ggml_is_contiguous(inputs) && belongs_to_cpu(node) &&
           node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) && all_zero(node->op_params, 1) &&
           all_zero(node->src, 2);
}

int64_t columns_of(const ggml_tensor* node) {
    return node->src[cells] ? node->src[cells]->ne[0] : node->src[keys]->ne[1];
}

bool is_supported(const ggml_tensor* node, const FlashParameters& parameters) {
    const auto& source = node->src;
    const auto fits = [&](Source which) {
        return source[which]->ne[3] == 1 || source[which]->ne[3] == node->ne[3];
    };
    const auto is_cache = [&](Source which) {
        const int64_t size = source[which]->ne[0];
        return is_readable(source[which]) && fits(which) && size % kernels::head_size_step == 0 &&
               size <= kernels::max_head_size;
    };
    const int64_t columns = columns_of(node);
    const bool has_plain_mask = source[mask] ? has_rows_of(source[mask], GGML_TYPE_F16) && fits(mask) &&
                                                   source[mask]->ne[2] == 1 && source[mask]->ne[0] == columns
                                             : columns <= std::ssize(hides_nothing);
    return belongs_to_cpu(node) && has_rows_of(node, GGML_TYPE_F32) && !ggml_is_empty(node) &&
           has_rows_of(source[queries], GGML_TYPE_F32) && is_cache(keys) && is_cache(values) &&
           source[keys]->ne[2] == source[values]->ne[2] && has_plain_mask && columns % kernels::tile == 0 &&
           parameters.alibi_bias == 0 && all_zero(node->op_params, sizeof parameters / sizeof(int32_t)) &&
           all_zero(source, source_count);
}

kernels::Attention describe(const ggml_tensor* node, float scale, float softcap) {
    const auto& source = node->src;
    const auto size = [&](Source which, int axis) { return static_cast<int>(source[which]->ne[axis]); };
    const auto rows = [&](Source which) -> kernels::Rows {
        const ggml_tensor* tensor = source[which];
        return {static_cast<char*>(tensor->data), tensor->nb[1], tensor->nb[2],
                tensor->ne[3] == 1 ? 0 : tensor->nb[3]};
    };
    return {
        .slices = size(queries, 3),
        .tokens = size(queries, 1),
        .columns = static_cast<int>(columns_of(node)),
        .kv_heads = size(keys, 2),
        .group = size(queries, 2) / size(keys, 2),
        .key_size = size(keys, 0),
        .value_size = size(values, 0),
        .key_format = format_of(source[keys]),
        .value_format = format_of(source[values]),
        .scale = scale,
        .softcap = softcap,
        .queries = rows(queries),
        .output = {static_cast<char*>(node->data), node->nb[2], node->nb[1], node->nb[3]},
        .keys = rows(keys),
        .values = rows(values),
        .mask = source[mask] ? rows(mask) : kernels::Rows{reinterpret_cast<char*>(hides_nothing), 0, 0, 0},
        .cells = source[cells]
                     ? kernels::Rows{static_cast<char*>(source[cells]->data), 0, 0, source[cells]->nb[1]}
                     : kernels::Rows{},
        .sinks = source[sinks] ? static_cast<const float*>(source[sinks]->data) : nullptr};
}

// The layout of a custom op's parameters is private, so they are copied from one that ggml has made.
void make_custom(ggml_tensor* node, ggml_custom_op_t function, void* data) {
    alignas(GGML_MEM_ALIGN) char memory[2 * sizeof(ggml_tensor)];
    ggml_context* context = ggml_init({sizeof memory, memory, /*no_alloc=*/true});
    const ggml_tensor* custom =
        ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, function, GGML_N_TASKS_MAX, data);
    node->op = custom->op;
    std::memcpy(node->op_params, custom->op_params, sizeof node->op_params);
    ggml_free(context);
}

}  // namespace

// A backend such as BLAS multiplies in the CPU's memory too, and would not know a custom op.
OwnKernels::OwnKernels(kernels::KernelSet set, int threads)
    : team_(set, threads),
      takes_linear_(set.linear_is_faster && !ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL)) {}

// A graph that llama.cpp reuses keeps its shapes, and the nodes that were changed the first time.
bool OwnKernels::visit(ggml_tensor* node, bool, void* self) {
    auto& own = *static_cast<OwnKernels*>(self);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) own.take_attention(node);
    if (node->op == GGML_OP_MUL_MAT && own.takes_linear_ && is_linear(node))
        make_custom(node, multiply, self);
    return false;  // True would ask to see the node's result, and cut the graph in two for it.
}

void OwnKernels::take_attention(ggml_tensor* node) {
    FlashParameters parameters;
    std::memcpy(&parameters, node->op_params, sizeof parameters);
    if (!is_supported(node, parameters)) return;
    const Variant wanted{this, parameters.scale, parameters.softcap};
    const auto found = std::ranges::find(variants_, wanted);
    team_.reserve(describe(node, wanted.scale, wanted.softcap));
    make_custom(node, attend, found == variants_.end() ? &variants_.emplace_back(wanted) : &*found);
}

void OwnKernels::attend(ggml_tensor* node, int thread, int threads, void* variant) {
    const auto [own, scale, softcap] = *static_cast<const Variant*>(variant);
    if (thread == 0) ++own->counts_.attention;
    own->team_.work(describe(node, scale, softcap), thread, threads);
}

void OwnKernels::multiply(ggml_tensor* node, int thread, int threads, void* self) {
    auto& own = *static_cast<OwnKernels*>(self);
    const ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    if (thread == 0) ++own.counts_.linear;
    own.team_.work(kernels::Linear{.tokens = static_cast<int>(ggml_nrows(inputs)),
                                   .input_size = static_cast<int>(weights->ne[0]),
                                   .output_size = static_cast<int>(weights->ne[1]),
                                   .format = format_of(weights),
                                   .weights = static_cast<const char*>(weights->data),
                                   .row_stride = weights->nb[1],
                                   .inputs = static_cast<float*>(inputs->data),
                                   .outputs = static_cast<float*>(node->data)},
                   thread, threads);
}

}  // namespace llama_actors

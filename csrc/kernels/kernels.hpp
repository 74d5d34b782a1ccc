// What our CPU kernels are given. Nothing in this folder depends on ggml.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace llama_actors::kernels {

constexpr int tile = 64;            // Columns are read so many at a time, and must be a multiple of it.
constexpr int head_size_step = 16;  // Head sizes must be a multiple of this.
constexpr int max_head_size = 576;
constexpr int max_task_rows = 192;  // Unless one token has more.
constexpr float lowest_score = -1e30f;
constexpr float log2_e = 1.44269504f;

enum class Format { f16, q8_0 };

// Contiguous rows, found by strides in bytes. A stride of zero shares the same rows among all.
struct Rows {
    char* data = nullptr;
    size_t row_stride = 0, head_stride = 0, slice_stride = 0;

    template <typename Value>
    Value* at(int row, int head, int slice) const {
        return reinterpret_cast<Value*>(data + row * row_stride + head * head_stride + slice * slice_stride);
    }
};

// output = softmax(scale * queries . keys + mask) . values, for each slice and each query head.
struct Attention {
    int slices;
    int tokens;   // In each slice.
    int columns;  // Of the mask. Each stands for one cell of the KV cache.
    int kv_heads;
    int group;  // The query heads that share a KV head.
    int key_size, value_size;
    Format key_format, value_format;
    float scale;
    float softcap;  // Zero for none.

    Rows queries, output;  // Floats, with a row for each token.
    Rows keys, values;     // A row for each cell.
    Rows mask;             // Halves, with a row for each token. Minus infinity hides a column.
    Rows cells;            // Each column's cell, or -1. Without data, a column is its own cell.
    const float* sinks;    // If any, a score for each query head, which takes weight and has no value.
};

// Some tokens and KV heads of one slice, over one in every `splits` tiles.
struct Task {
    int slice;
    int first_token, tokens;
    int first_head, heads;
    int split, splits;

    // Its rows go by KV head, then by token, then by member of the group.
    int query_head(const Attention& p, int row) const {
        return (first_head + row / (tokens * p.group)) * p.group + row % p.group;
    }
    float* row_in(const Rows& rows, const Attention& p, int row) const {
        return rows.at<float>(first_token + row / p.group % tokens, query_head(p, row), slice);
    }
};

// A softmax in progress, for each of a task's rows. Scores are in base 2. The result is outputs / sums, both
// being scaled by 2 ** -maxima.
struct Partial {
    float *outputs, *maxima, *sums;
};

// outputs = inputs . transposed(weights). The sizes are multiples of 32 and of a tile.
struct Linear {
    int tokens, input_size, output_size;
    Format format;
    const char* weights;
    size_t row_stride;
    float *inputs, *outputs;  // A row for each token, end to end.

    // A few tokens read the weights directly, and more share a widened copy of each tile.
    bool is_direct() const { return tokens <= 16; }
    int output_step() const { return is_direct() ? 16 : tile; }
};

// The kernels for one instruction set.
struct KernelSet {
    const char* name;
    void (*attend)(const Attention&, const Task&, Partial);
    void (*linear)(const Linear&, int first_token, int tokens, int first_output, int outputs);
    bool linear_is_faster;  // Than ggml's. Attention always is.
};

extern const KernelSet avx512, avx2, neon;

// Those that this CPU can run, fastest first.
std::vector<KernelSet> usable();

// At least so many floats, aligned for any vector. They belong to the calling thread.
float* scratch(size_t size);

}  // namespace llama_actors::kernels

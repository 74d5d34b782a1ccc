// A linear layer is the first half of attention, with rows of weights for keys.

constexpr int depth_step = 128;  // So much of a tile, widened, fits in the first-level cache.

struct EvenRows {
    const char* first;
    size_t stride;

    const char* operator[](int row) const { return first + row * stride; }
};

template <Format format>
void apply_linear(const Linear& p, int first_token, int tokens, int first_output, int outputs) {
    using Weights = Stored<format, EvenRows>;
    const Matrix inputs{p.inputs + ptrdiff_t{first_token} * p.input_size, p.input_size};
    const Matrix results = Matrix{p.outputs, p.output_size}.from(first_token, first_output);
    const auto rows = [&](int output, int start) {
        const size_t row = (first_output + output) % p.output_size;
        return EvenRows{p.weights + row * p.row_stride + Weights::offset(start), p.row_stride};
    };
    if (p.is_direct()) {
        // ggml aligns to 32 bytes, and vectors that cross cache lines would halve the speed.
        const Matrix aligned{scratch(tokens * p.input_size), p.input_size};
        std::copy_n(inputs.data, tokens * p.input_size, aligned.data);
        for (int output = 0; output < outputs; output += lanes) {
            const Weights weights{rows(output, 0), rows(output + lanes, 0)};
            dot_products(aligned, weights, results.from(0, output), tokens, p.input_size, lanes);
        }
        return;
    }
    const Matrix columns{scratch(depth_step * tile), tile};
    for (int output = 0; output < outputs; output += tile) {
        for (int start = 0; start < p.input_size; start += depth_step) {
            const int depth = std::min(depth_step, p.input_size - start);
            const bool last = start + depth == p.input_size;
            const EvenRows next = last ? rows(output + tile, 0) : rows(output, start + depth);
            widen_to_columns(Weights{rows(output, start), next}, depth, columns);
            multiply(inputs.from(0, start), columns, results.from(0, output), tokens, depth, tile, start > 0);
        }
    }
}

void linear(const Linear& p, int first_token, int tokens, int first_output, int outputs) {
    (p.format == Format::f16 ? apply_linear<Format::f16> : apply_linear<Format::q8_0>)(p, first_token, tokens,
                                                                                       first_output, outputs);
}

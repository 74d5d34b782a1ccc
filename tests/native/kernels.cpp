// Runs the kernels of every instruction set that this CPU has against a float64 reference, on seeded
// problems. Its argument is how many. Buffers have their exact sizes, for the sanitizers.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "kernels/team.hpp"

using namespace llama_actors::kernels;

constexpr uint16_t hidden = 0xFC00, not_a_number = 0x7E00;

double from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                        : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                       : std::ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

struct Dice {
    std::mt19937 engine;

    int below(int end) { return engine() % end; }
    template <typename Value>
    Value among(std::initializer_list<Value> values) {
        return values.begin()[below(values.size())];
    }
    // Of either sign, and under 2 ** top.
    uint16_t half(int top) { return below(2) << 15 | (14 + top - below(4)) << 10 | below(1024); }
};

// Keys, values or weights, laid out as in llama.cpp, and the same in doubles.
struct Cache {
    std::vector<char> bytes;
    std::vector<double> exact;
    size_t row_bytes;
    int size, heads;

    Cache(Dice& dice, Format format, int row_size, int head_count, int cells, int poisoned)
        : size(row_size), heads(head_count) {
        const auto add_half = [&](uint16_t bits) {
            bytes.insert(bytes.end(), {char(bits), char(bits >> 8)});
            return from_half(bits);
        };
        double scale = 0;
        for (int i = 0; i < cells * heads * size; ++i) {
            const bool bad = i / (heads * size) == poisoned;
            if (format == Format::f16) {
                exact.push_back(add_half(bad ? not_a_number : dice.half(1)));
            } else {
                if (i % 32 == 0) scale = add_half(bad ? not_a_number : dice.half(-6));
                bytes.push_back(dice.below(256));
                exact.push_back(scale * int8_t(bytes.back()));
            }
        }
        bytes.shrink_to_fit();
        row_bytes = bytes.size() / cells / heads;
    }

    Rows rows(size_t cells_in_slice) {
        return {bytes.data(), heads * row_bytes, row_bytes, cells_in_slice * heads * row_bytes};
    }
    const double* row(int cell, int head) const { return &exact[(cell * heads + head) * size]; }
};

// Causal, a sliding window, packed texts, interleaved sequences, biases, or nothing at all.
uint16_t mask_at(Dice& dice, int kind, int position, int column) {
    const bool shown[] = {column <= position,
                          column <= position && column > position - 70,
                          column / 23 == position / 23,
                          column % 5 == position % 5,
                          dice.below(3) > 0,
                          position % 2 == 0};
    return !shown[kind] ? hidden : kind == 4 ? dice.half(2) : 0;
}

// Of any instruction set. A result that depends on how many threads came is infinitely wrong.
double largest_error(Dice& dice, const auto& problem, std::vector<float>& output,
                     const std::vector<double>& expected) {
    double error = 0;
    for (const KernelSet& set : usable()) {
        Team team(set, dice.among({1, 2, 3, 16}));
        if constexpr (requires { team.reserve(problem); }) team.reserve(problem);
        std::vector<float> first;
        for (const int members : {3, 1, 5}) {
            std::fill(output.begin(), output.end(), 1e9f);
            std::vector<std::thread> threads;
            for (int i = 0; i < members; ++i)
                threads.emplace_back([&, i] { team.work(problem, i, members); });
            for (std::thread& thread : threads) thread.join();
            if (first.empty()) first = output;
            if (std::memcmp(first.data(), output.data(), sizeof(float) * output.size())) return INFINITY;
        }
        for (size_t i = 0; i < output.size(); ++i) {
            const bool alike = std::isnan(output[i]) == std::isnan(expected[i]);
            error = std::fmax(error, alike ? std::abs(output[i] - expected[i]) : INFINITY);
        }
    }
    return error;
}

double try_attention(Dice dice) {
    Attention p{};
    p.key_format = dice.among({Format::f16, Format::f16, Format::q8_0});
    p.value_format = dice.among({p.key_format, p.key_format, Format::f16, Format::q8_0});
    const auto head_size = [&](Format format) {
        return format == Format::f16 ? dice.among({16, 32, 48, 64, 80, 112, 128, 256, max_head_size})
                                     : dice.among({32, 64, 96, 128, 256});
    };
    do {
        p.slices = dice.among({1, 1, 2, 5});
        p.tokens = dice.among({1, 1, 2, 7, 40, 65, 200});
        p.columns = tile * dice.among({1, 2, 4, 9, 20});
        p.kv_heads = dice.among({1, 2, 3, 8});
        p.group = dice.among({1, 1, 2, 3, 7, 16, max_task_rows + 8});
        p.key_size = head_size(p.key_format), p.value_size = head_size(p.value_format);
    } while (1.0 * p.slices * p.tokens * p.columns * p.kv_heads * p.group * (p.key_size + p.value_size) >
                 2e7 ||
             p.slices * p.columns * p.kv_heads * (p.key_size + p.value_size) > 1e6);
    p.scale = dice.among({1.0f, 1.0f, 12.0f}) / std::sqrt(float(p.key_size));
    p.softcap = dice.among({0.0f, 0.0f, 2.0f, 50.0f});

    const int heads = p.kv_heads * p.group, rows = p.slices * p.tokens * heads;
    const bool listed = dice.below(2);
    const int cells = p.slices * p.columns, poisoned = dice.below(3) ? -1 : dice.below(p.columns);
    Cache keys(dice, p.key_format, p.key_size, p.kv_heads, cells, dice.below(2) ? poisoned : -1);
    Cache values(dice, p.value_format, p.value_size, p.kv_heads, cells, poisoned);
    std::vector<float> queries(rows * p.key_size), output(rows * p.value_size), sinks(heads);
    for (float& x : queries) x = from_half(dice.half(1));
    for (float& x : sinks) x = from_half(dice.half(3));
    std::vector<int32_t> cell_of(cells);
    for (int i = 0; i < cells; ++i) cell_of[i] = !listed ? i : dice.below(9) ? dice.below(cells) : -1;
    const bool one_row = !listed && dice.below(6) == 0;  // Every token shares it, as where there is no mask.
    std::vector<uint16_t> mask;
    for (int slice = 0; slice < p.slices; ++slice) {
        const int kind = dice.below(6), start = dice.below(p.columns);
        for (int i = 0; i < p.tokens * p.columns; ++i) {
            const bool padding = cell_of[slice * p.columns + i % p.columns] < 0;
            mask.push_back(padding ? hidden : mask_at(dice, kind, start + i / p.columns, i % p.columns));
        }
    }
    if (one_row) mask.resize(p.columns);
    mask.shrink_to_fit();

    const auto by_token = [&](auto& data, size_t size, size_t head_count) {
        const size_t bytes = size * sizeof data[0];
        return Rows{reinterpret_cast<char*>(data.data()), head_count * bytes, bytes,
                    p.tokens * head_count * bytes};
    };
    p.queries = by_token(queries, p.key_size, heads);
    p.output = by_token(output, p.value_size, heads);
    p.mask = by_token(mask, one_row ? 0 : p.columns, 1);
    p.keys = keys.rows(listed ? 0 : p.columns), p.values = values.rows(listed ? 0 : p.columns);
    if (listed) p.cells = {reinterpret_cast<char*>(cell_of.data()), 0, 0, p.columns * sizeof(int32_t)};
    if (dice.below(3) == 0) p.sinks = sinks.data();

    std::vector<double> expected(output.size());
    for (int row = 0; row < rows; ++row) {
        const int head = row % heads, token = row / heads;
        std::vector<std::pair<double, int>> scores;
        if (p.sinks) scores.emplace_back(sinks[head], -1);
        for (int column = 0; column < p.columns; ++column) {
            const uint16_t bias = mask[(one_row ? 0 : token * p.columns) + column];
            if (bias == hidden) continue;
            const int cell = cell_of[token / p.tokens * p.columns + column];
            const double* key = keys.row(cell, head / p.group);
            double score = 0;
            for (int i = 0; i < p.key_size; ++i) score += p.scale * key[i] * queries[row * p.key_size + i];
            if (p.softcap) score = p.softcap * std::tanh(score / p.softcap);
            scores.emplace_back(score + from_half(bias), cell);
        }
        double top = -INFINITY, total = 0;
        for (const auto& [score, cell] : scores) top = std::fmax(top, score);
        for (const auto& [score, cell] : scores) total += std::exp(score - top);
        for (const auto& [score, cell] : scores) {
            if (cell < 0) continue;
            const double weight = std::exp(score - top) / total, *value = values.row(cell, head / p.group);
            for (int i = 0; i < p.value_size; ++i) expected[row * p.value_size + i] += weight * value[i];
        }
    }

    return largest_error(dice, p, output, expected);
}

double try_linear(Dice dice) {
    const Format format = dice.among({Format::f16, Format::q8_0});
    const int tokens = dice.among({1, 2, 3, 7, 16, 17, 50, 100, max_task_rows + 5});
    const int size = 32 * dice.among({1, 3, 4, 9}), rows = tile * dice.among({1, 2, 5, tokens < 4 ? 70 : 3});
    const Cache weights(dice, format, size, 1, rows, -1);
    std::vector<float> inputs(tokens * size), output(tokens * rows);
    for (float& x : inputs) x = from_half(dice.half(-1));
    std::vector<double> expected(output.size());
    for (size_t i = 0; i < expected.size(); ++i) {
        for (int k = 0; k < size; ++k)
            expected[i] += inputs[i / rows * size + k] * weights.row(i % rows, 0)[k];
    }
    const Linear p{tokens,        size,         rows, format, weights.bytes.data(), weights.row_bytes,
                   inputs.data(), output.data()};
    return largest_error(dice, p, output, expected);
}

int main(int, char** arguments) {
    double worst = 0;
    for (int seed = 0; seed < std::atoi(arguments[1]); ++seed) {
        const double attention = try_attention({std::mt19937(seed)}),
                     linear = try_linear({std::mt19937(seed)});
        if (std::max(attention, linear) > 1e-3)
            std::fprintf(stderr, "seed %d: %g, %g\n", seed, attention, linear);
        worst = std::max({worst, attention, linear});
    }
    for (const KernelSet& set : usable()) std::printf("%s ", set.name);
    std::printf("%g\n", worst);
}

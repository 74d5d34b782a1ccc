#include "kernels/team.hpp"

#include <algorithm>
#include <cmath>

namespace llama_actors::kernels {
namespace {

constexpr int tasks_per_thread = 4;  // So that uneven tasks even out.
constexpr int fewest_tiles_in_split = 2;
constexpr size_t least_run_bytes = 256 << 10;
constexpr int least_block_tokens = 48;
constexpr size_t alignment = 64;
constexpr int line_floats = alignment / sizeof(float);

int divide_up(int a, int b) { return (a + b - 1) / b; }

// The start and the size of one of several nearly equal parts.
std::pair<int, int> part_of(int64_t whole, int part, int parts) {
    const int start = whole * part / parts;
    return {start, whole * (part + 1) / parts - start};
}

float* aligned(std::vector<float>& storage, size_t size) {
    if (storage.size() < size + line_floats) storage.resize(size + line_floats);
    void* start = storage.data();
    size_t room = storage.size() * sizeof(float);
    return static_cast<float*>(std::align(alignment, size * sizeof(float), start, room));
}

}  // namespace

std::vector<KernelSet> usable() {
    std::vector<KernelSet> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
        found.push_back(avx512);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2);
#elif defined(__aarch64__)
    found.push_back(neon);
#endif
    return found;
}

float* scratch(size_t size) {
    thread_local std::vector<float> storage;
    return aligned(storage, size);
}

// A unit is some tokens and KV heads. A cell's heads lie side by side, so with few tokens a unit takes many
// heads, and reads the cache in order. If that leaves too few units, each is split by columns.
struct Team::Plan {
    int tokens, token_blocks, heads, head_blocks, splits, rows;
    size_t partial_size;

    Plan(const Attention& p, int threads) {
        token_blocks = divide_up(p.tokens, std::max(max_task_rows / p.group, 1));
        tokens = divide_up(p.tokens, token_blocks);
        const int blocks = p.slices * token_blocks;
        const int most_splits = std::max(p.columns / tile / fewest_tiles_in_split, 1);
        const int most_heads = divide_up(p.kv_heads, divide_up(threads, blocks * most_splits));
        heads = std::clamp(max_task_rows / (tokens * p.group), 1, most_heads);
        head_blocks = divide_up(p.kv_heads, heads);
        const int wanted = threads > 1 ? threads * tasks_per_thread : 1;
        splits = std::min(divide_up(wanted, blocks * head_blocks), most_splits);
        rows = heads * tokens * p.group;
        partial_size = divide_up(rows * (p.value_size + 2), line_floats) * line_floats;
    }

    int units(const Attention& p) const { return p.slices * token_blocks * head_blocks; }

    // A prompt's last tokens see the most, so they go first.
    Task task(const Attention& p, int unit, int split) const {
        const int first_token = (token_blocks - 1 - unit % token_blocks) * tokens;
        const int first_head = unit / token_blocks % head_blocks * heads;
        return {.slice = unit / token_blocks / head_blocks,
                .first_token = first_token,
                .tokens = std::min(tokens, p.tokens - first_token),
                .first_head = first_head,
                .heads = std::min(heads, p.kv_heads - first_head),
                .split = split,
                .splits = splits};
    }

    Partial partial(const Attention& p, float* first, int split) const {
        float* outputs = first + split * partial_size;
        return {outputs, outputs + rows * p.value_size, outputs + rows * (p.value_size + 1)};
    }

    // Merges a unit's splits, and its sinks.
    void finish(const Attention& p, const Task& unit, float* first) const {
        for (int row = 0; row < unit.heads * unit.tokens * p.group; ++row) {
            const float sink = p.sinks ? p.sinks[unit.query_head(p, row)] * log2_e : -INFINITY;
            float maximum = sink;
            for (int split = 0; split < splits; ++split) {
                maximum = std::max(maximum, partial(p, first, split).maxima[row]);
            }
            float total = p.sinks ? std::exp2(sink - maximum) : 0;
            for (int split = 0; split < splits; ++split) {
                const Partial part = partial(p, first, split);
                float& factor = part.maxima[row];
                factor = factor == maximum ? 1 : std::exp2(factor - maximum);
                total += factor * part.sums[row];
            }
            float* output = unit.row_in(p.output, p, row);
            for (int split = 0; split < splits; ++split) {
                const Partial part = partial(p, first, split);
                const float share = total == 0 ? 0 : part.maxima[row] / total;
                const float* values = part.outputs + row * p.value_size;
                for (int at = 0; at < p.value_size; ++at) {
                    output[at] = (split ? output[at] : 0) + share * values[at];
                }
            }
        }
    }
};

void Team::reserve(const Attention& problem) {
    const Plan plan(problem, threads_);
    if (plan.splits == 1) return;
    const size_t units = plan.units(problem);
    aligned(partials_, units * plan.splits * plan.partial_size);
    if (splits_done_.size() < units) splits_done_ = std::vector<std::atomic<int>>(units);
}

// Each member begins with the task of its own number, and then takes whichever is next.
void Team::share_out(int tasks, int member, int members, auto do_task) {
    if (member < tasks) do_task(member);
    if (tasks <= members) return;
    for (int number; (number = members + claimed_++) < tasks;) do_task(number);
    if (++members_done_ == members) claimed_ = members_done_ = 0;
}

void Team::work(const Attention& problem, int member, int members) {
    const Plan plan(problem, threads_);
    const bool is_split = plan.splits > 1;
    share_out(plan.units(problem) * plan.splits, member, members, [&](int number) {
        thread_local std::vector<float> own;
        const int unit = number / plan.splits;
        const Task task = plan.task(problem, unit, number % plan.splits);
        float* first = is_split ? aligned(partials_, 0) + unit * plan.splits * plan.partial_size
                                : aligned(own, plan.partial_size);
        set_.attend(problem, task, plan.partial(problem, first, task.split));
        if (is_split && ++splits_done_[unit] < plan.splits) return;
        if (is_split) splits_done_[unit] = 0;
        plan.finish(problem, task, first);
    });
}

// A few tokens wait on memory, which long runs of rows suit. Many go a tile at a time, in blocks of tokens.
void Team::work(const Linear& p, int member, int members) {
    const int step = p.output_step(), steps = p.output_size / step;
    const int rounds =
        std::clamp<size_t>(p.output_size * p.row_stride / least_run_bytes / members, 1, tasks_per_thread);
    const int runs = p.is_direct() ? std::min(rounds * members, steps) : steps;
    const int wanted =
        members > 1 ? std::min(divide_up(members * tasks_per_thread, runs), p.tokens / least_block_tokens)
                    : 1;
    const int blocks = std::max(divide_up(p.tokens, max_task_rows), wanted);
    share_out(runs * blocks, member, members, [&](int number) {
        const auto [first_token, tokens] = part_of(p.tokens, number / runs, blocks);
        const auto [first_step, count] = part_of(steps, number % runs, runs);
        set_.linear(p, first_token, tokens, first_step * step, count * step);
    });
}

}  // namespace llama_actors::kernels

// Attention goes through the cache a tile at a time, with a running softmax, and skips what the mask hides.
// For a prompt, a tile is widened to floats once, and then is a plain matrix to every query that sees it. One
// token's few queries read the cache directly instead, since they wait on memory and not on arithmetic.

constexpr int most_direct_queries = 8;
constexpr uint16_t hidden = 0xFC00;  // Minus infinity, as a half.

// Where one head's row of the cache is, for each column of a tile. Hidden columns get zeros, so that whatever
// their cells hold is never read.
struct TileRows {
    const char* of[tile];

    void find(const Rows& cache, const int32_t* cells, int head, int slice) {
        static constexpr char zeros[2 * max_head_size] = {};
        const char* first = cache.at<char>(0, head, slice);
        const size_t stride = cache.row_stride;
        for (int c = 0; c < tile; ++c) of[c] = cells[c] < 0 ? zeros : first + cells[c] * stride;
    }
};

// Returns whether all are finite.
bool widen_values(auto values, int size, Matrix to) {
    Floats total{};
    for (int c = 0; c < tile; ++c) {
        Floats row_total{};
        values.prefetch(c, 0, size);
        for (int at = 0; at < size; at += lanes) {
            const Floats x = values(c, at);
            store(to.row(c) + at, x);
            row_total += x;
        }
        total += row_total;
    }
    return std::isfinite(sum_of(total));
}

template <Format key_format, Format value_format>
class Attender {
public:
    Attender(const Attention& problem, const Task& task, Partial partial)
        : p_(problem), task_(task), partial_(partial), head_rows_(task.tokens * problem.group) {
        const int rows = task.heads * head_rows_, widest = std::max(p_.key_size, p_.value_size);
        queries_ = {scratch(rows * p_.key_size + (head_rows_ + widest) * tile), p_.key_size};
        scores_ = {queries_.row(rows), tile};
        widened_ = scores_.row(head_rows_);
        outputs_ = {partial.outputs, p_.value_size};

        const float scale = p_.softcap ? p_.scale / p_.softcap : p_.scale * log2_e;
        for (int row = 0; row < rows; ++row) {
            const float* query = task_.row_in(p_.queries, p_, row);
            for (int at = 0; at < p_.key_size; at += lanes)
                store(queries_.row(row) + at, load(query + at) * scale);
        }
        std::fill_n(partial.outputs, rows * p_.value_size, 0.0f);
        std::fill_n(partial.maxima, rows, lowest_score);
        std::fill_n(partial.sums, rows, 0.0f);
    }

    void run() {
        const int step = task_.splits * tile;
        for (column_ = task_.split * tile; column_ < p_.columns; column_ += step) {
            int32_t cells[tile], next_cells[tile];
            if (!find_seen_cells(0, task_.tokens, cells)) continue;
            list_cells(column_ + step < p_.columns ? column_ + step : column_, next_cells);
            find(keys_, p_.keys, cells, 0);
            // The values are fetched while the keys are read, and the next keys while the values are.
            for (int head = 0; head < task_.heads; ++head) {
                find(values_, p_.values, cells, head);
                weigh(head);
                find(keys_, p_.keys, head + 1 < task_.heads ? cells : next_cells, (head + 1) % task_.heads);
                add_values(head);
            }
        }
    }

private:
    enum class Sees : uint8_t { nothing, some, all };

    bool is_direct() const { return task_.tokens == 1 && p_.group <= most_direct_queries; }

    const uint16_t* mask_of(int token) const {
        return p_.mask.at<const uint16_t>(task_.first_token + token, 0, task_.slice) + column_;
    }

    void find(TileRows& rows, const Rows& cache, const int32_t* cells, int head) const {
        rows.find(cache, cells, task_.first_head + head, task_.slice);
    }

    void list_cells(int column, int32_t* cells) const {
        if (p_.cells.data) {
            std::copy_n(p_.cells.at<int32_t>(0, 0, task_.slice) + column, tile, cells);
        } else {
            for (int c = 0; c < tile; ++c) cells[c] = column + c;
        }
    }

    // Notes what each of these tokens sees of the tile, and lists the cells that any of them does.
    bool find_seen_cells(int first, int end, int32_t* cells) {
        uint16_t seen[tile] = {};
        bool any = false;
        for (int token = first; token < end; ++token) {
            const uint16_t* mask = mask_of(token);
            uint16_t shown = 0, biased = 0;
            for (int c = 0; c < tile; ++c) {
                seen[c] |= mask[c] ^ hidden;
                shown |= mask[c] ^ hidden;
                biased |= mask[c];
            }
            sees_[token] = !shown ? Sees::nothing : biased ? Sees::some : Sees::all;
            any |= shown != 0;
        }
        list_cells(column_, cells);
        for (int c = 0; c < tile; ++c) cells[c] = seen[c] ? cells[c] : -1;
        return any;
    }

    // Moves `first` on to the next token that sees the tile, and returns how many do so in a row.
    int next_run(int& first) const {
        while (first < task_.tokens && sees_[first] == Sees::nothing) ++first;
        int end = first;
        while (end < task_.tokens && sees_[end] != Sees::nothing) ++end;
        return end - first;
    }

    void weigh(int head) {
        const Stored<key_format, const char* const*> keys{keys_.of, values_.of};
        const Matrix columns{widened_, tile};
        if (!is_direct()) widen_to_columns(keys, p_.key_size, columns);
        for (int first = 0, count; (count = next_run(first)); first += count) {
            const int row = first * p_.group, rows = count * p_.group;
            const Matrix queries = queries_.from(head * head_rows_ + row);
            if (is_direct()) {
                dot_products(queries, keys, scores_, rows, p_.key_size, tile);
            } else {
                multiply(queries, columns, scores_.from(row), rows, p_.key_size, tile, false);
            }
            for (int token = first; token < first + count; ++token) {
                for (int own = token * p_.group; own < (token + 1) * p_.group; ++own) {
                    softmax(scores_.row(own), token, head * head_rows_ + own);
                }
            }
        }
    }

    // Turns one row's scores into weights, and rescales what it has so far if it has a new maximum.
    void softmax(float* scores, int token, int row) {
        Floats x[tile / lanes], top = splat(lowest_score), total{};
        UNROLLED for (int v = 0; v < tile / lanes; ++v) {
            x[v] = load(scores + v * lanes);
            if (p_.softcap) x[v] = hyperbolic_tangent(x[v]) * (p_.softcap * log2_e);
            if (sees_[token] == Sees::some) {
                const Floats bias = load_halves(mask_of(token) + v * lanes);
                x[v] = bias == -INFINITY ? bias : x[v] + bias * log2_e;
            }
            top = larger(x[v], top);
        }
        float& maximum = partial_.maxima[row];
        if (const float highest = largest_of(top); highest > maximum) {
            const Floats factor = power_of_two(splat(maximum - highest));
            for (int at = 0; at < p_.value_size; at += lanes)
                store(outputs_.row(row) + at, outputs_(row, at) * factor);
            partial_.sums[row] *= factor[0];
            maximum = highest;
        }
        const Floats offset = splat(maximum);
        UNROLLED for (int v = 0; v < tile / lanes; ++v) {
            const Floats weights = power_of_two(x[v] - offset);
            store(scores + v * lanes, weights);
            total += weights;
        }
        partial_.sums[row] += sum_of(total);
    }

    void add_values(int head) {
        const Stored<value_format, const char* const*> values{values_.of, keys_.of};
        if (is_direct()) return add(head, 0, 1, values);
        const Matrix widened{widened_, p_.value_size};
        const bool finite = widen_values(values, p_.value_size, widened);
        for (int first = 0, count; (count = next_run(first)); first += count) {
            if (finite) {
                add(head, first, count, widened);
            } else {  // A weight of zero does not stop a NaN, so each token reads only its own cells.
                count = 1;
                int32_t own[tile];
                find_seen_cells(first, first + count, own);
                find(values_, p_.values, own, head);
                add(head, first, count, values);
            }
        }
    }

    void add(int head, int first_token, int tokens, auto values) {
        const int row = first_token * p_.group;
        multiply(scores_.from(row), values, outputs_.from(head * head_rows_ + row), tokens * p_.group, tile,
                 p_.value_size, true);
    }

    const Attention& p_;
    const Task& task_;
    Partial partial_;
    int head_rows_;
    int column_ = 0;  // The tile's first.
    Matrix queries_, scores_, outputs_;
    float* widened_;
    TileRows keys_, values_;
    Sees sees_[max_task_rows];
};

template <Format key_format>
void attend_with_keys(const Attention& p, const Task& task, Partial partial) {
    p.value_format == Format::f16 ? Attender<key_format, Format::f16>(p, task, partial).run()
                                  : Attender<key_format, Format::q8_0>(p, task, partial).run();
}

void attend(const Attention& p, const Task& task, Partial partial) {
    (p.key_format == Format::f16 ? attend_with_keys<Format::f16> : attend_with_keys<Format::q8_0>)(p, task,
                                                                                                   partial);
}

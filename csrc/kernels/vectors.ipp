// Arithmetic on vectors, and matrix products, for any instruction set. The file of each includes this, after
// defining `Floats`, `block_vectors`, `load_halves`, `load_bytes`, `sum_of`, `largest_of` and `interleave`.

constexpr int lanes = sizeof(Floats) / sizeof(float);
constexpr int block_rows = 6;  // With `block_vectors`, as many sums as the registers can hold.

using Integers = int32_t __attribute__((vector_size(sizeof(Floats))));

inline Floats load(const float* from) {
    Floats x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline Floats splat(float x) { return x - Floats{}; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Within 1e-5. What is too small to matter becomes zero, since subnormal numbers are slow. NaN stays NaN.
inline Floats power_of_two(Floats x) {
    constexpr float rounder = 0x1.8p23f + 127;  // Leaves the biased exponent in a sum's lowest bits.
    const Floats shifted = x + rounder;
    const Floats f = x - (shifted - rounder);
    const Floats fraction =
        1 + f * (0.69314718f + f * (0.24022212f + f * (0.05550711f + f * (0.00967136f + f * 0.00133336f))));
    return x < -64 ? Floats{} : fraction * (Floats)((Integers)shifted << 23);
}

inline Floats hyperbolic_tangent(Floats x) {
    const Floats e = power_of_two(larger(x, -x) * (-2 * log2_e));
    const Floats size = (1 - e) / (1 + e);
    return x < 0 ? -size : size;
}

inline void transpose(Floats (&square)[lanes]) {
    UNROLLED for (int round = 1; round < lanes; round *= 2) {
        Floats mixed[lanes];
        UNROLLED for (int i = 0; i < lanes / 2; ++i)
            interleave(square[i], square[i + lanes / 2], mixed + 2 * i);
        UNROLLED for (int i = 0; i < lanes; ++i)
            square[i] = mixed[i];
    }
}

// Lane i of the result is the sum of vector i.
template <int half = lanes / 2>
inline Floats sums_of(Floats (&x)[lanes]) {
    UNROLLED for (int i = 0; i < half; ++i) {
        Floats mixed[2];
        interleave(x[i], x[i + half], mixed);
        x[i] = mixed[0] + mixed[1];
    }
    if constexpr (half > 1) return sums_of<half / 2>(x);
    return x[0];
}

// Rows of floats. Like `Stored`, it gives the vector at a row and a column.
struct Matrix {
    float* data;
    ptrdiff_t stride;

    float* row(int number) const { return data + number * stride; }
    Matrix from(int first_row, int first_column = 0) const { return {row(first_row) + first_column, stride}; }
    Floats operator()(int number, int at) const { return load(row(number) + at); }
    void prefetch(int, int, int) const {}
};

// Rows as a model or its cache stores them. Reading them can start the next ones on their way from memory.
template <Format format, typename Addresses>
struct Stored {
    Addresses rows, next;

    // A Q8_0 row is blocks of a scale, which is a half, and 32 bytes.
    static constexpr int block = format == Format::f16 ? lanes : 32;
    static size_t offset(unsigned at) { return format == Format::f16 ? 2 * at : at / 32 * 34; }

    Floats operator()(int row, unsigned at) const { return in_block(row, at - at % block, at % block); }
    Floats in_block(int row, unsigned start, int at) const {
        if constexpr (format == Format::f16) return unscaled(row, start, at);
        return unscaled(row, start, at) * scale(row, start);
    }
    Floats unscaled(int row, unsigned start, int at) const {
        const char* bytes = rows[row] + offset(start);
        return format == Format::f16 ? load_halves(bytes) : load_bytes(bytes + 2 + at);
    }
    float scale(int row, unsigned start) const { return load_halves(rows[row] + offset(start))[0]; }

    // GCC drops a call that only prefetches, unless it has been inlined.
    [[gnu::always_inline]] void prefetch(int row, int at, int count) const {
        if (at % 32) return;  // So many values take at most one cache line.
        for (int i = 0; i < count; i += 32) __builtin_prefetch(next[row] + offset(at + i), 0, 2);
    }
};

template <int rows, int vectors>
inline void multiply_block(Matrix a, auto b, Matrix c, int depth, int at, bool add) {
    Floats sums[rows][vectors];
    UNROLLED for (int r = 0; r < rows; ++r) {
        UNROLLED for (int v = 0; v < vectors; ++v)
            sums[r][v] = add ? c(r, at + v * lanes) : Floats{};
    }
    for (int k = 0; k < depth; ++k) {
        Floats row[vectors];
        b.prefetch(k, at, vectors * lanes);
        UNROLLED for (int v = 0; v < vectors; ++v)
            row[v] = b(k, at + v * lanes);
        UNROLLED for (int r = 0; r < rows; ++r) {
            UNROLLED for (int v = 0; v < vectors; ++v)
                sums[r][v] += a.row(r)[k] * row[v];
        }
    }
    UNROLLED for (int r = 0; r < rows; ++r) {
        UNROLLED for (int v = 0; v < vectors; ++v)
            store(c.row(r) + at + v * lanes, sums[r][v]);
    }
}

// Few rows take more vectors, or each sum would wait for its own last addition.
template <int rows, int vectors = rows <= 3 ? 4 : block_vectors>
inline void multiply_rows(Matrix a, auto b, Matrix c, int depth, int width, bool add, int at = 0) {
    for (; at + vectors * lanes <= width; at += vectors * lanes) {
        multiply_block<rows, vectors>(a, b, c, depth, at, add);
    }
    if constexpr (vectors > 1) multiply_rows<rows, vectors / 2>(a, b, c, depth, width, add, at);
}

// c = a . b, or c += a . b, where a is `count` by `depth` and b is `depth` by `width`.
template <int rows = block_rows>
void multiply(Matrix a, auto b, Matrix c, int count, int depth, int width, bool add) {
    for (; count >= rows; count -= rows, a = a.from(rows), c = c.from(rows)) {
        multiply_rows<rows>(a, b, c, depth, width, add);
    }
    if constexpr (rows > 1) {
        if (count) multiply<rows - 1>(a, b, c, count, depth, width, add);
    }
}

// Adds the products of one block of each of some stored rows, from `column` on, with each row of a.
template <int rows, int columns>
[[gnu::always_inline]] inline void add_block(Matrix a, auto b, int column, int start, Floats* products) {
    if constexpr (rows == 1 && b.block > lanes) {  // Scaling the sum is then less work than each vector.
        UNROLLED for (int i = 0; i < columns; ++i) {
            b.prefetch(column + i, start, 1);
            Floats sum = a(0, start) * b.unscaled(column + i, start, 0);
            UNROLLED for (int at = lanes; at < b.block; at += lanes)
                sum += a(0, start + at) * b.unscaled(column + i, start, at);
            products[i] += sum * b.scale(column + i, start);
        }
        return;
    }
    UNROLLED for (int at = 0; at < b.block; at += lanes) {
        UNROLLED for (int i = 0; i < columns; ++i) {
            const Floats stored = b.in_block(column + i, start, at);
            if (at == 0) b.prefetch(column + i, start, 1);
            UNROLLED for (int r = 0; r < rows; ++r)
                products[r * columns + i] += a(r, start + at) * stored;
        }
    }
}

// c = a . transposed(b), where a is `count` by `depth` and b is `width` by `depth`. It reads b as it is
// stored, which is best for a few rows. Up to a vector's worth of dot products go together.
template <int rows = 4>
void dot_products(Matrix a, auto b, Matrix c, int count, int depth, int width) {
    constexpr int columns = lanes / std::bit_ceil(unsigned{rows});
    for (; count >= rows; count -= rows, a = a.from(rows), c = c.from(rows)) {
        for (int column = 0; column < width; column += columns) {
            Floats products[lanes];
            UNROLLED for (int i = 0; i < lanes; ++i)
                products[i] = Floats{};
            for (int start = 0; start < depth; start += b.block) {
                add_block<rows, columns>(a, b, column, start, products);
            }
            float sums[lanes];
            store(sums, sums_of(products));
            UNROLLED for (int r = 0; r < rows; ++r)
                std::copy_n(sums + r * columns, columns, c.row(r) + column);
        }
    }
    if constexpr (rows > 1) {
        if (count) dot_products<rows - 1>(a, b, c, count, depth, width);
    }
}

// Widens a tile of stored rows to floats, and turns them into columns, for `multiply`.
void widen_to_columns(auto stored, int depth, Matrix to) {
    for (int row = 0; row < tile; row += lanes) {
        for (int at = 0; at < depth; at += lanes) {
            Floats square[lanes];
            UNROLLED for (int i = 0; i < lanes; ++i)
                square[i] = stored(row + i, at);
            transpose(square);
            UNROLLED for (int i = 0; i < lanes; ++i)
                store(to.row(at + i) + row, square[i]);
        }
        for (int i = 0; i < lanes; ++i) stored.prefetch(row + i, 0, depth);
    }
}

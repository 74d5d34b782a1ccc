#ifdef __x86_64__
#include <immintrin.h>

#include "kernels/target.hpp"

namespace llama_actors::kernels {

BEGIN_TARGET("avx2,fma,f16c")
namespace {

using Floats = float __attribute__((vector_size(32)));
constexpr int block_vectors = 2;

inline Floats load_halves(const void* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

inline Floats load_bytes(const void* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

inline float sum_of(Floats x) {
    __m128 rest = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    rest += _mm_movehl_ps(rest, rest);
    return rest[0] + rest[1];
}

inline float largest_of(Floats x) {
    __m128 rest = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    rest = _mm_max_ps(rest, _mm_movehl_ps(rest, rest));
    return std::max(rest[0], rest[1]);
}

inline void interleave(Floats a, Floats b, Floats* to) {
    const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    to[0] = _mm256_permute2f128_ps(low, high, 0x20);
    to[1] = _mm256_permute2f128_ps(low, high, 0x31);
}

#include "kernels/vectors.ipp"
// These two build on it.
#include "kernels/attention.ipp"
#include "kernels/linear.ipp"

}  // namespace
END_TARGET

const KernelSet avx2{"avx2", attend, linear, /*linear_is_faster=*/true};

}  // namespace llama_actors::kernels
#endif

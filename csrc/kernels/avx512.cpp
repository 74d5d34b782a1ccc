#ifdef __x86_64__
// GCC 12 takes the intrinsics' deliberately undefined operands for mistakes.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "kernels/target.hpp"

namespace llama_actors::kernels {

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
namespace {

using Floats = float __attribute__((vector_size(64)));
constexpr int block_vectors = 4;

inline Floats load_halves(const void* from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

inline Floats load_bytes(const void* from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

inline float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
inline float largest_of(Floats x) { return _mm512_reduce_max_ps(x); }

inline void interleave(Floats a, Floats b, Floats* to) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    to[0] = _mm512_permutex2var_ps(a, low, b);
    to[1] = _mm512_permutex2var_ps(a, _mm512_add_epi32(low, _mm512_set1_epi32(8)), b);
}

#include "kernels/vectors.ipp"
// These two build on it.
#include "kernels/attention.ipp"
#include "kernels/linear.ipp"

}  // namespace
END_TARGET

const KernelSet avx512{"avx512", attend, linear, /*linear_is_faster=*/true};

}  // namespace llama_actors::kernels
#endif

#ifdef __aarch64__
#include <arm_neon.h>

#include "kernels/target.hpp"

namespace llama_actors::kernels {
namespace {

using Floats = float __attribute__((vector_size(16)));
constexpr int block_vectors = 4;

inline Floats load_halves(const void* from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(from))));
}

inline Floats load_bytes(const void* from) {
    uint32_t four;
    std::memcpy(&four, from, sizeof four);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four)))));
}

inline float sum_of(Floats x) { return vaddvq_f32(x); }
inline float largest_of(Floats x) { return vmaxvq_f32(x); }

inline void interleave(Floats a, Floats b, Floats* to) {
    to[0] = vzip1q_f32(a, b);
    to[1] = vzip2q_f32(a, b);
}

#include "kernels/vectors.ipp"
// These two build on it.
#include "kernels/attention.ipp"
#include "kernels/linear.ipp"

}  // namespace

// On Arm, ggml multiplies in halves and in bytes, which floats cannot match.
const KernelSet neon{"neon", attend, linear, /*linear_is_faster=*/false};

}  // namespace llama_actors::kernels
#endif

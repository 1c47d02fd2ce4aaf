// Integer codes as pairs of 16-bit floats, exactly and without a conversion instruction.
//
// A code plus half of its range goes into the low byte of a half. In both dtypes that is a tiny
// float in proportion to the byte, and one fused multiply-add makes the code of it. No factor is
// large enough to reach the code itself, so the result is the code over kShrink.
#pragma once

#include "common/vector.cuh"

namespace jaxkern::weight_only {

template <DType kFloat, DType kCodes>
class Widening {
 public:
  static constexpr float kShrink = kFloat == DType::kBF16 ? 64 : 512;
  using Two = std::conditional_t<kFloat == DType::kBF16, __nv_bfloat162, __half2>;

  // The second of two int4 codes stays in the upper half of its byte. gridDim.z is 1, and keeps the
  // assembler from loading the factors anew for nearly every use.
  __device__ Widening()
      : factors_(
            opaque(gridDim.z * (power(kLargest - (kNibbles ? 4 : 0)) << 16 | power(kLargest)))) {}

  // The pair for two codes of 1.
  __device__ static constexpr uint32_t ones() { return both(power(kOne)); }

  // Codes 2 i and 2 i + 1 of a word. All the pairs of a word share the first instructions.
  __device__ __forceinline__ uint32_t pair_at(uint32_t word, int i) const {
    // A selector from 8 up spreads the sign of a byte, which gives a zero.
    const uint32_t bytes =
        kNibbles ? permute(mask_and_flip(word, 0x0F0F0F0F, 0x08080808),
                           mask_and_flip(word, 0xF0F0F0F0, 0x80808080), 0x8480 + 0x101 * i)
                 : permute(word ^ 0x80808080, 0, 0x4140 + 0x202 * i);
    return widened(bytes, two(both(0x8000 | power(kOne + bit_width(kCodes) - 1))));
  }

  // The bytes for pair `i` of 8 codes. If those are int4, both words must be the one that they
  // fill.
  __device__ __forceinline__ static uint32_t bytes_of_eight(uint32_t low, uint32_t high,
                                                            unsigned i) {
    const uint32_t bytes = permute(low, high, kNibbles ? 0x101 * i : 0x100 + 0x202 * i);
    return kNibbles ? mask_and_flip(bytes, 0x00F0000F, 0x00800008)
                    : mask_and_flip(bytes, 0x00FF00FF, 0x00800080);
  }

  // For the codes themselves, the addends take away half of their range, over kShrink.
  __device__ __forceinline__ uint32_t widened(uint32_t bytes, Two addends) const {
    return fma(bytes, two(factors_), addends);
  }

  __device__ __forceinline__ static uint32_t fma(uint32_t pair, Two factors, Two addends) {
    const Two result = __hfma2(two(pair), factors, addends);
    return reinterpret_cast<const uint32_t&>(result);
  }

  __device__ __forceinline__ static Two two(uint32_t bits) { return reinterpret_cast<Two&>(bits); }

 private:
  static constexpr bool kBrain = kFloat == DType::kBF16, kNibbles = kCodes == DType::kI4;
  static constexpr int kLargest = kBrain ? 127 : 15, kOne = kBrain ? -6 : -9;  // Exponents.

  __device__ static constexpr uint32_t power(int n) { return (kLargest + n) << (kBrain ? 7 : 10); }
  __device__ static constexpr uint32_t both(uint32_t half) { return half << 16 | half; }

  __device__ __forceinline__ static uint32_t permute(uint32_t low, uint32_t high, uint32_t bytes) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(bytes));
    return low;
  }

  // The compiler would spend an instruction on each constant.
  __device__ __forceinline__ static uint32_t mask_and_flip(uint32_t word, uint32_t mask,
                                                           uint32_t flip) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flip));
    return word;
  }

  uint32_t factors_;
};

}  // namespace jaxkern::weight_only

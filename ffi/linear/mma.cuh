// mma.sync on 16 by 8 sums and 32 bytes of depth, for each dtype.
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "common/operands.h"

namespace jaxkern {

template <DType kInput>
using Sum = std::conditional_t<kInput == DType::kI8, int32_t, float>;

// `tall` has the upper and the lower 8 rows of the first 16 bytes, and then of the second.
template <DType kInput>
__device__ __forceinline__ void add_product(Sum<kInput> (&sums)[4], uint4 tall, uint2 flat) {
  if constexpr (kInput == DType::kF8) {
    // Ada's float8 accumulator drops low bits, as Hopper's does. So it starts anew each time.
    float part[4];
    cute::SM89_16x8x32_F32E4M3E4M3F32_TN::fma(part[0], part[1], part[2], part[3], tall.x, tall.y,
                                              tall.z, tall.w, flat.x, flat.y, 0.f, 0.f, 0.f, 0.f);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  } else {
    using Atom = std::conditional_t<
        kInput == DType::kI8, cute::SM80_16x8x32_S32S8S8S32_TN,
        std::conditional_t<kInput == DType::kBF16, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                           cute::SM80_16x8x16_F32F16F16F32_TN>>;
    auto& [a, b, c, d] = reinterpret_cast<typename Atom::DRegisters&>(sums);
    Atom::fma(a, b, c, d, tall.x, tall.y, tall.z, tall.w, flat.x, flat.y, a, b, c, d);
  }
}

}  // namespace jaxkern

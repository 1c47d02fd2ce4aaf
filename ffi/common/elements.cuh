// Conversion between float32 and the stored dtypes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "common/operands.h"

namespace jaxkern {

// The dtypes that some code is compiled for.
template <DType kFirst, DType... kOthers>
struct DTypes {
  static constexpr bool kHasCodes = (is_code(kFirst) || ... || is_code(kOthers));
  static constexpr bool has(DType dtype) {
    return ((dtype == kFirst) || ... || (dtype == kOthers));
  }

  // Calls `f(Tag<dtype>)`. Put whole loops inside `f`, so that the branch is taken once.
  template <class F>
  __device__ __forceinline__ static void with(DType dtype, F f) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (dtype != kFirst) return DTypes<kOthers...>::with(dtype, f);
    }
    f(Tag<kFirst>{});
  }
};

using Floats = DTypes<DType::kBF16, DType::kF32, DType::kF16>;
using Codes = DTypes<DType::kI8, DType::kF8, DType::kI4>;
using FloatsAndBytes = DTypes<DType::kF8, DType::kI8, DType::kBF16, DType::kF32, DType::kF16>;
using FloatsAndCodes =
    DTypes<DType::kI8, DType::kBF16, DType::kF8, DType::kI4, DType::kF32, DType::kF16>;

// The float in the low bits of `bits`.
template <DType T>
__device__ __forceinline__ float decode(uint32_t bits) {
  if constexpr (T == DType::kF32) {
    return __uint_as_float(bits);
  } else if constexpr (T == DType::kBF16) {
    return __uint_as_float(bits << 16);
  } else {
    static_assert(T == DType::kF16);
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  }
}

// Rounds two neighbours half to even, and shifts them into `word` from below, with `low` lowest.
// Codes saturate, and NaN becomes the integer 0.
template <DType T>
__device__ __forceinline__ uint32_t push_pair(uint32_t word, float low, float high) {
  if constexpr (T == DType::kBF16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else if constexpr (T == DType::kF16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else if constexpr (T == DType::kF8) {
    return word << 16 | __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  } else if constexpr (T == DType::kI8) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return word;
  } else {
    static_assert(T == DType::kI4);
    asm("cvt.pack.sat.s4.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return word;
  }
}

// Two neighbours alone. Codes are multiplied by `factor` first.
template <DType T>
__device__ __forceinline__ uint32_t encode_pair(float low, float high, float factor = 1.f) {
  return is_code(T) ? push_pair<T>(0, low * factor, high * factor) : push_pair<T>(0, low, high);
}

// One element of a float array, in two steps, so that other work can hide the load's latency.
__device__ __forceinline__ uint32_t load_float_bits(const void* data, DType dtype, int64_t index) {
  return dtype == DType::kF32 ? static_cast<const uint32_t*>(data)[index]
                              : static_cast<const uint16_t*>(data)[index];
}

// The same for an optional vector, which gives 0 if it is absent.
__device__ __forceinline__ uint32_t load_float_bits(const Source& vector, int index) {
  return vector.data ? load_float_bits(vector.data, vector.dtype, index) : 0;
}

__device__ __forceinline__ float decode_float(DType dtype, uint32_t bits) {
  float value;
  Floats::with(dtype, [&](auto tag) { value = decode<tag.value>(bits); });
  return value;
}

// 1 / scale as division rounds it, but without a call, around which registers would spill.
// kNormal promises that both it and its reciprocal are normal floats, as a measured scale's are.
template <bool kNormal = false>
__device__ __forceinline__ float reciprocal(float scale) {
  float guess;
  if constexpr (kNormal) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  } else {
    asm("rcp.approx.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  }
  const float refined = fmaf(guess, fmaf(-guess, scale, 1.f), guess);
  return kNormal || isfinite(refined) ? refined : guess;
}

// What a result's values are multiplied by before they are rounded, if it has at most one scale.
__device__ __forceinline__ float static_factor(const Sink& sink) {
  return reciprocal(sink.scales.of(0));
}

// 2^x in one instruction, to about 2 ulp. Results below the normal range are 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

inline constexpr float kLog2E = 1.44269504f;

}  // namespace jaxkern

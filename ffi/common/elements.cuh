// Conversion between float32 and the stored dtypes, and vector loads and stores of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "common/operands.h"

namespace jaxkern {

template <DType T>
using Tag = std::integral_constant<DType, T>;

// Calls `f(Tag<dtype>)`. Put whole loops inside `f`, so that the branch is taken once.
template <class F>
__device__ __forceinline__ void with_float_dtype(DType dtype, F f) {
  if (dtype == DType::kBF16) {
    f(Tag<DType::kBF16>{});
  } else if (dtype == DType::kF32) {
    f(Tag<DType::kF32>{});
  } else {
    f(Tag<DType::kF16>{});
  }
}

template <class F>
__device__ __forceinline__ void with_dtype(DType dtype, F f) {
  if (dtype == DType::kF8) {
    f(Tag<DType::kF8>{});
  } else if (dtype == DType::kI8) {
    f(Tag<DType::kI8>{});
  } else {
    with_float_dtype(dtype, f);
  }
}

// The element in the low bits of `bits`.
template <DType T>
__device__ __forceinline__ float decode(uint32_t bits) {
  if constexpr (T == DType::kF32) {
    return __uint_as_float(bits);
  } else if constexpr (T == DType::kBF16) {
    return __uint_as_float(bits << 16);
  } else if constexpr (T == DType::kF16) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  } else if constexpr (T == DType::kI8) {
    return static_cast<int8_t>(bits);
  } else {
    return __half2float(__nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(bits), __NV_E4M3));
  }
}

// Two neighbours, rounded half to even, with `low` in the low bits. Codes are multiplied by
// `factor` first. Both 8-bit dtypes saturate, and NaN becomes 0 in int8.
template <DType T>
__device__ __forceinline__ uint32_t encode_pair(float low, float high, float factor = 1.f) {
  if constexpr (is_code(T)) {
    low *= factor;
    high *= factor;
  }
  if constexpr (T == DType::kBF16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else if constexpr (T == DType::kF16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else if constexpr (T == DType::kI8) {
    uint32_t pair;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(pair)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return pair;
  } else {
    static_assert(T == DType::kF8);
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  }
}

// N neighbours as they lie in memory, moved in accesses of up to 16 bytes. N is 1 or 8.
template <DType T, int N>
struct alignas(N* byte_width(T) < 16 ? N * byte_width(T) : 16) Packed {
  static constexpr int kWidth = byte_width(T);
  using Word = std::conditional_t<(N * kWidth >= 4), uint32_t,
                                  std::conditional_t<kWidth == 2, uint16_t, uint8_t>>;
  Word words[N * kWidth / sizeof(Word)];

  // `index` counts elements, and is a multiple of N.
  __device__ __forceinline__ static Packed load(const void* data, int64_t index) {
    return *reinterpret_cast<const Packed*>(static_cast<const char*>(data) + index * kWidth);
  }

  __device__ __forceinline__ float operator[](int i) const {
    return decode<T>(words[i * kWidth / 4] >> (i * kWidth % 4 * 8));
  }

  __device__ __forceinline__ static void store(void* data, int64_t index, const float* values,
                                               float factor) {
    Packed packed = {};
    if constexpr (T == DType::kF32) {
#pragma unroll
      for (int i = 0; i < N; ++i) packed.words[i] = __float_as_uint(values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const uint32_t pair = encode_pair<T>(values[i], values[(i + 1) % N], factor);
        packed.words[i * kWidth / 4] |= static_cast<Word>(pair << (i * kWidth % 4 * 8));
      }
    }
    *reinterpret_cast<Packed*>(static_cast<char*>(data) + index * kWidth) = packed;
  }
};

// One element of a float array, in two steps, so that other work can hide the load's latency.
__device__ __forceinline__ uint32_t load_float_bits(const void* data, DType dtype, int64_t index) {
  return dtype == DType::kF32 ? static_cast<const uint32_t*>(data)[index]
                              : static_cast<const uint16_t*>(data)[index];
}

__device__ __forceinline__ float decode_float(DType dtype, uint32_t bits) {
  float value;
  with_float_dtype(dtype, [&](auto tag) { value = decode<tag.value>(bits); });
  return value;
}

// 2^x in one instruction, to about 2 ulp. Results below the normal range are 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

inline constexpr float kLog2E = 1.44269504f;

}  // namespace jaxkern

// From a matmul's sums to its float32 results: the scales, the bias and the activation.
//
// It works on strips of 16 rows and 64 columns, held by one warp as mma.sync and wgmma leave them:
// strip[4 * j + 2 * h + e] is row lane / 4 + 8 * h and column 8 * j + 2 * (lane % 4) + e.
#pragma once

#include "common/elements.cuh"
#include "linear/linear.h"

namespace jaxkern {

inline constexpr int kStripColumns = 64;
using Strip = float[kStripColumns / 2];

struct ColumnTerms {
  float scale;
  float bias;
};

// Unlike fmaxf, this keeps a NaN.
__device__ __forceinline__ float relu(float x) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
}

// x Phi(x) = relu(x) - |x| Phi(-|x|). The polynomial is a minimax fit to log2 Phi(-a) on [0, 6],
// and the result is within 3e-7 of the true one before rounding. It takes ten instructions.
__device__ __forceinline__ float gelu_erf(float x) {
  const float a = fminf(fabsf(x), 6.f);
  float p = 3.46891328e-5f;
  p = p * a - 7.77922645e-4f;
  p = p * a + 8.08503244e-3f;
  p = p * a - 5.336675e-2f;
  p = p * a - 0.458856731f;
  p = p * a - 1.15115309f;
  return relu(x) - a * fast_exp2(p * a - 1.f);
}

// x * sigmoid(gate)
__device__ __forceinline__ float gated(float x, float gate) {
  return __fdividef(x, 1.f + fast_exp2(gate * -kLog2E));
}

// 1 + tanh(u) = 2 sigmoid(2 u), which does not cancel in the negative tail.
__device__ __forceinline__ float gelu_tanh(float x) {
  return gated(x, x * (1.59576912f + 0.0713548163f * x * x));
}

__device__ __forceinline__ float silu(float x) { return gated(x, x); }

template <float (*kFunction)(float)>
__device__ __forceinline__ void transform(Strip& strip) {
#pragma unroll
  for (float& value : strip) value = kFunction(value);
}

// The first step, which also moves this thread's sums out of the accumulator.
template <class Sum>
__device__ __forceinline__ void scale_rows(Strip& strip, const Sum* sums,
                                           const float (&row_scales)[2]) {
  using Signed = std::conditional_t<std::is_integral_v<Sum>, int32_t, float>;
#pragma unroll
  for (int i = 0; i < kStripColumns / 2; ++i) {
    strip[i] = static_cast<Signed>(sums[i]) * row_scales[i / 2 % 2];
  }
}

// The rest, given the terms of the strip's columns.
__device__ __forceinline__ void finish_strip(Strip& strip, const ColumnTerms* terms,
                                             Activation activation) {
#pragma unroll
  for (int j = 0; j < kStripColumns / 8; ++j) {
    const float4 two = reinterpret_cast<const float4*>(terms)[4 * j + threadIdx.x % 4];
#pragma unroll
    for (int i = 4 * j; i < 4 * j + 4; i += 2) {
      strip[i] = strip[i] * two.x + two.y;
      strip[i + 1] = strip[i + 1] * two.z + two.w;
    }
  }
  if (activation == Activation::kNone) return;
  if (activation == Activation::kGeluErf) {
    transform<gelu_erf>(strip);
  } else if (activation == Activation::kGeluTanh) {
    transform<gelu_tanh>(strip);
  } else if (activation == Activation::kRelu) {
    transform<relu>(strip);
  } else {
    transform<silu>(strip);
  }
}

}  // namespace jaxkern

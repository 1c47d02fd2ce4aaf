// The activations of a matmul's output stage.
#pragma once

#include "common/row/fold.cuh"
#include "linear/linear.h"

namespace jaxkern {

__device__ __forceinline__ float relu(float x) { return Max{}(x, 0.f); }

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
  float share;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1.f + fast_exp2(gate * -kLog2E)));
  return x * share;
}

// 1 + tanh(u) = 2 sigmoid(2 u), which does not cancel in the negative tail.
__device__ __forceinline__ float gelu_tanh(float x) {
  return gated(x, x * (1.59576912f + 0.0713548163f * x * x));
}

// Calls `f(function)` unless there is no activation. Put whole loops inside `f`.
template <class F>
__device__ __forceinline__ void with_activation(Activation activation, F f) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kGeluErf) {
    f([](float x) { return gelu_erf(x); });
  } else if (activation == Activation::kGeluTanh) {
    f([](float x) { return gelu_tanh(x); });
  } else if (activation == Activation::kRelu) {
    f([](float x) { return relu(x); });
  } else {
    f([](float x) { return gated(x, x); });
  }
}

// Either GELU on the way to float8, for two values at once in float16: the form of gelu_erf, with a
// quartic. It takes half the instructions, and its error is at most a fifth of a float8 step.
class Float8Gelu {
 public:
  // The factor is one over the result's scale. Beyond these, float8 reaches values that
  // float16 lacks, or that the fit gets wrong.
  __device__ static bool serves(const LinearOutput& output, float factor) {
    return output.out.dtype == DType::kF8 && factor >= 0x1p-7f && factor <= 0x1p7f &&
           (output.activation == Activation::kGeluErf ||
            output.activation == Activation::kGeluTanh);
  }

  __device__ Float8Gelu(Activation activation, float factor) : factor_(both(factor)) {
    constexpr float kErf[] = {2.88981e-3f, -3.88212e-2f, -0.476423f, -1.14357f};
    constexpr float kTanh[] = {-6.93912e-3f, -4.37319e-3f, -0.51296f, -1.13035f};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fit_[i] = activation == Activation::kGeluErf ? both(kErf[i]) : both(kTanh[i]);
    }
  }

  // The two codes, with `low` lowest.
  __device__ __forceinline__ uint32_t operator()(float low, float high) const {
    const __half2 x = __floats2half2_rn(low, high), a = __hmin2(__habs2(x), both(6.f));
    __half2 p = fit_[0];
#pragma unroll
    for (int i = 1; i < 4; ++i) p = __hfma2(p, a, fit_[i]);
    p = __hfma2(p, a, both(-1.f));
    uint32_t& bits = reinterpret_cast<uint32_t&>(p);
    asm("ex2.approx.f16x2 %0, %0;" : "+r"(bits));
    const __half2 y = __hfma2(-a, p, __hmax2_nan(x, both(0.f)));
    return __nv_cvt_halfraw2_to_fp8x2(y * factor_, __NV_SATFINITE, __NV_E4M3);
  }

 private:
  __device__ static __half2 both(float value) { return __float2half2_rn(value); }

  __half2 fit_[4];
  __half2 factor_;
};

}  // namespace jaxkern

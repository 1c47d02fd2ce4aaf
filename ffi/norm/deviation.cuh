// What the norm's own kernels share with the matmul that ends in a norm.
#pragma once

namespace jaxkern {

// With epsilon 0, a constant row still gives beta, even if rounding took its variance below 0.
__device__ __forceinline__ float inverse_deviation(float variance, float epsilon) {
  const float square = variance + epsilon;
  return square <= 0.f ? 1.f : rsqrtf(square);
}

}  // namespace jaxkern

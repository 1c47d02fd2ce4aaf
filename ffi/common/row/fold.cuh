// Ways to join two values, and joining those of a warp's lanes.
#pragma once

#include "common/vector.cuh"

namespace jaxkern {

struct Add {
  template <class T>
  __device__ __forceinline__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

struct Multiply {
  __device__ __forceinline__ Vector operator()(const Vector& a, const Vector& b) const {
    return a * b;
  }
};

// Unlike fmaxf and fminf, these keep a NaN.
struct Max {
  __device__ float operator()(float a, float b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

struct Min {
  __device__ float operator()(float a, float b) const {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

// Folds each value over aligned runs of `lanes` lanes, a power of two. They all get the result.
template <class T, int N, class Op>
__device__ __forceinline__ void across_lanes(Array<T, N>& values, unsigned lanes, Op op) {
  const auto join = [&](unsigned distance) {
#pragma unroll
    for (T& value : values.at) value = op(value, __shfl_xor_sync(~0u, value, distance));
  };
  if (N == 1 && lanes == 32) {
    join(16), join(8), join(4), join(2), join(1);
  } else {
#pragma unroll 1
    while (lanes /= 2) join(lanes);
  }
}

}  // namespace jaxkern

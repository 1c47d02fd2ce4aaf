// Adds up the rows of a block's threads, always in the same order.
#pragma once

#include "common/vector.cuh"

namespace jaxkern {

// Stores the sum of `mine` over threadIdx.y, unless `sums` is null. The whole block, of up to
// kThreads, calls this.
template <int kThreads>
__device__ __forceinline__ void store_column_sums(float* sums, Vector mine) {
  __shared__ float all[kVector][kThreads];
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kVector; ++i) all[i][thread] = mine[i];
  __syncthreads();
  if (threadIdx.y || !sums) return;
#pragma unroll 1
  for (unsigned y = 1; y < blockDim.y; ++y) {
    mine = mine + Vector::of([&](int i) { return all[i][thread + y * blockDim.x]; });
  }
  store<DType::kF32>(reinterpret_cast<char*>(sums), encode<DType::kF32>(mine));
}

}  // namespace jaxkern

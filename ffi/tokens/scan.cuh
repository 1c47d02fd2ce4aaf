// Prefix sums over a block of any whole number of warps.
#pragma once

#include <algorithm>
#include <cub/warp/warp_scan.cuh>

#include "common/operands.h"

namespace jaxkern {

inline constexpr int kMaxTokenThreads = 1024;

struct Prefix {
  int before;
  int total;
};

// Sums one count from each warp. A barrier must pass between two calls.
__device__ __forceinline__ Prefix scan_warps(int count) {
  __shared__ int of_warp[kMaxTokenThreads / 32];
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (lane == 31) of_warp[warp] = count;
  __syncthreads();
  const int theirs = lane < blockDim.x / 32 ? of_warp[lane] : 0;
  return {__reduce_add_sync(~0u, lane < warp ? theirs : 0), __reduce_add_sync(~0u, theirs)};
}

// The sum of `count` over this lane and those before it.
__device__ __forceinline__ int scan_lanes(int count) {
  __shared__ cub::WarpScan<int>::TempStorage unused[kMaxTokenThreads / 32];
  cub::WarpScan<int>(unused[threadIdx.x / 32]).InclusiveSum(count, count);
  return count;
}

// How many bits of `word` are set below this lane's.
__device__ __forceinline__ int rank_in(uint32_t word) {
  return __popc(word & ((1u << threadIdx.x % 32) - 1));
}

// A block with about `each` of `count` items for a thread.
inline int threads_for(int count, int each) {
  return 32 * std::clamp(ceil_div(count, 32 * each), 1, kMaxTokenThreads / 32);
}

}  // namespace jaxkern

// Which tiles a persistent block computes, and in what order.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "linear/linear.h"

namespace jaxkern::hopper {

// Calls `f(row, column)` for each tile of this block that its cluster has real rows for. Whole
// warps call this.
//
// Clusters take turns down a band of rows, then move right. Those running at the same time then
// cover a squarish patch, and find each other's operands in L2.
template <int kRows, int kColumns, class F>
__device__ __forceinline__ void for_each_tile(const LinearArgs& args, int cluster, F f) {
  constexpr unsigned kBand = 8;
  const int height = kRows * cluster;
  const unsigned down = ceil_div(args.rows, height);
  const unsigned across = ceil_div(args.columns, kColumns);
#pragma unroll 1
  for (unsigned i = blockIdx.x / cluster; i < down * across; i += gridDim.x / cluster) {
    const unsigned top = i / (kBand * across) * kBand;
    const unsigned band = min(kBand, down - top);
    const unsigned within = i - top * across;
    const int row = (top + within % band) * height;
    // The vote shows the compiler that the warp agrees, which keeps the loop in uniform registers.
    if (__any_sync(~0u, args.real.any_in(row, min(row + height, args.rows)))) {
      f(row + cute::block_rank_in_cluster() * kRows, within / band * kColumns);
    }
  }
}

}  // namespace jaxkern::hopper

// Which tiles a persistent block computes, and in what order.
//
// Clusters take turns down a band of rows, then move right. Those running at the same time then
// cover a squarish patch, and find each other's operands in L2.
#pragma once

#include <cutlass/fast_math.h>

#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>

#include "linear/linear.h"

namespace jaxkern::hopper {

// Built on the host, because every warp walks it between two tiles and division is slow there.
// Its unit is a cluster's tiles, which lie below each other.
template <int kRows, int kColumns>
class Schedule {
 public:
  Schedule() = default;

  Schedule(const LinearArgs& args, int cluster, int multiprocessors) : height_(kRows * cluster) {
    const int down = ceil_div(args.rows, height_), across = ceil_div(args.columns, kColumns);
    units_ = down * across;
    clusters_ = std::min(units_, multiprocessors / cluster);
    full_bands_ = down / kBand;
    per_band_ = cutlass::FastDivmod(kBand * across);
    last_band_ = cutlass::FastDivmod(std::max(down % kBand, 1));
  }

  int clusters() const { return clusters_; }

  // Calls `f(row, column)` for each tile of this block that its cluster has real rows for. Whole
  // warps call this.
  template <class F>
  __device__ __forceinline__ void for_each_tile(const LinearArgs& args, F f) const {
#pragma unroll 1
    for (int unit = cute::cluster_id_in_grid().x; unit < units_; unit += clusters_) {
      int band, within;
      per_band_(band, within, unit);
      int right = static_cast<unsigned>(within) / kBand, down = within & (kBand - 1);
      if (band == full_bands_) last_band_(right, down, within);
      const int row = (band * kBand + down) * height_;
      // The vote shows the compiler that the warp agrees, which keeps this in uniform registers.
      if (__any_sync(~0u, args.real.any_in(row, min(row + height_, args.rows)))) {
        f(row + cute::block_rank_in_cluster() * kRows, right * kColumns);
      }
    }
  }

 private:
  static constexpr int kBand = 8;

  int height_;
  int units_;
  int clusters_;
  int full_bands_;
  cutlass::FastDivmod per_band_;
  cutlass::FastDivmod last_band_;
};

}  // namespace jaxkern::hopper

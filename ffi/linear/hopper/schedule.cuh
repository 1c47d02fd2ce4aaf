// Which tiles a persistent block computes, and in what order.
//
// Only tiles with real rows are numbered, so the clusters get equal shares whatever the lengths.
#pragma once

#include "common/vector.cuh"
#include "linear/hopper/main_loop.cuh"

namespace jaxkern::hopper {

// Numbers the stretches of kRows rows that hold a real row. A whole warp uses it, and keeps a
// window of 32 stretches, so it is fastest for numbers near the last one.
template <int kRows>
class RealStretches {
 public:
  __device__ __forceinline__ explicit RealStretches(const Product& product) : product_(product) {}

  __device__ __forceinline__ int count() {
    if (has_no_gaps()) {
      const int32_t* lengths = product_.real.lengths;
      return ceil_div(lengths ? min(max(*lengths, 0), product_.rows) : product_.rows, kRows);
    }
    int total = 0;
#pragma unroll 1
    for (int start = 0; start < product_.rows; start += kWindow) total += __popc(look(start));
    return total;
  }

  __device__ __forceinline__ int first_row(int number) {
    if (has_no_gaps()) return number * kRows;
#pragma unroll 1
    while (number < before_ || number >= before_ + __popc(real_)) {
      const bool back = number < before_;
      if (!back) before_ += __popc(real_);
      real_ = look(start_ += back ? -kWindow : kWindow);
      if (back) before_ -= __popc(real_);
    }
    // As many lanes lie before the stretch as have not passed it.
    const int passed = __popc(real_ << (31 - threadIdx.x % 32));
    return start_ + kRows * __popc(__ballot_sync(~0u, before_ + passed <= number));
  }

 private:
  static constexpr int kWindow = 32 * kRows;

  __device__ bool has_no_gaps() const {
    return !product_.real.lengths || product_.real.period.value() == product_.rows;
  }

  __device__ __forceinline__ unsigned look(int start) const {
    const int row = start + threadIdx.x % 32 * kRows, rows = product_.rows;
    return __ballot_sync(~0u, row < rows && product_.real.any_in(row, min(row + kRows, rows)));
  }

  const Product& product_;
  int start_ = -kWindow;
  unsigned real_ = 0;
  int before_ = 0;  // The real stretches before the window.
};

struct Schedule {
  static constexpr int kBand = 8;
  int across;  // In units, each of which is the tiles of a cluster.
  Divisor per_band;
  bool backwards;
};

// The tiles of this block, in the rows that a RealStretches or its like numbers. A whole warp walks
// them.
//
// Clusters take turns down a band of rows and then move right, so those running at the same time
// cover a squarish patch, and find each other's operands in L2.
template <class Stretches, int kColumns, bool kSideBySide>
class Walk {
 public:
  int row;  // These stay as they are once the walk is done.
  int column;
  int number;  // That of its stretch, unless kSideBySide.

  __device__ __forceinline__ Walk(const Stretches& stretches, const Product& product,
                                  const LoopPlan& plan, const Schedule& schedule)
      : product_(product),
        plan_(plan),
        schedule_(schedule),
        stretches_(stretches),
        count_(stretches_.count()),
        unit_(blockIdx.y) {
    locate();
  }

  __device__ bool done() const { return unit_ >= down() * schedule_.across; }

  __device__ bool is_last() const { return unit_ + gridDim.y >= down() * schedule_.across; }

  __device__ __forceinline__ void next() {
    unit_ += gridDim.y;
    locate();
  }

 private:
  __device__ int turned(int n) const { return schedule_.backwards ? count_ - 1 - n : n; }
  __device__ bool pairs() const { return !kSideBySide && plan_.cluster == 2; }
  __device__ int down() const { return (count_ + pairs()) >> pairs(); }

  __device__ __forceinline__ void locate() {
    if (done()) return;
    if constexpr (kSideBySide) {
      row = stretches_.first_row(turned(unit_)), column = blockIdx.x * kColumns;
      return;
    }
    const int top = schedule_.per_band.divide(unit_) * Schedule::kBand;
    const unsigned within = unit_ - top * schedule_.across;
    const unsigned height = min(Schedule::kBand, down() - top), right = opaque(within / height);
    number = ((top + within - right * height) << pairs()) + (pairs() ? blockIdx.x : 0);
    // The last pair may lack its lower tile, whose block then works below the matrix.
    if (number < count_) number = turned(number);
    row = number < count_ ? stretches_.first_row(number) : product_.rows;
    column = right * kColumns;
  }

  const Product& product_;
  const LoopPlan& plan_;
  const Schedule& schedule_;
  Stretches stretches_;
  const int count_;
  int unit_;
};

}  // namespace jaxkern::hopper

// The scales and offsets of a tile, which pass through shared memory beside its codes.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/vector.cuh"
#include "linear/linear.h"

namespace jaxkern::weight_only {

// A stage has kSpans stretches of kSpan codes, each of which lies within one group.
template <int kColumns, int kSpans, int kSpan, int kThreads>
class TermPanel {
 public:
  using Memory = float2[kSpans * (kColumns + 2)];

  __device__ TermPanel(const Product& product, const Scales& groups, int left)
      : product_(product),
        groups_(groups),
        columns_left_(opaque(product.columns - left - column())),
        first_(opaque(int64_t{left + column()} * groups.row_stride)),
        place_(opaque(place(span(), column()))),
        depth_(span() * kSpan) {}

  __device__ __forceinline__ void fetch(Memory& memory) {
    using Copy = cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>;
    const int64_t first = first_ + groups_.group.divide(min(depth_, product_.depth - 1));
#pragma unroll
    for (int right = 0; right < kColumns; right += kAtOnce) {
      if (right + kAtOnce > kColumns && right + column() >= kColumns) break;
      const int64_t index = first + int64_t{right} * groups_.row_stride;
      float2& terms = memory[place_ + right];
      Copy::copy(groups_.scale[index], terms.x, right < columns_left_);
      if (groups_.offset) Copy::copy(groups_.offset[index], terms.y, right < columns_left_);
    }
    depth_ += kSpans * kSpan;
  }

  __device__ static int place(int span, int column) { return span * (kColumns + 2) + column; }

 private:
  static constexpr int kAtOnce = kThreads / kSpans;

  __device__ static int span() { return threadIdx.x % kSpans; }
  __device__ static int column() { return threadIdx.x / kSpans; }

  const Product& product_;
  const Scales& groups_;
  const int columns_left_;
  const int64_t first_;
  const int place_;
  int depth_;
};

}  // namespace jaxkern::weight_only

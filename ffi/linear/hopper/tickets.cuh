// A ticket tells a consumer warpgroup where its next tile is, and holds that tile's scales and
// bias.
#pragma once

#include <cutlass/arch/barrier.h>

#include "common/wgmma.cuh"
#include "linear/output_stage.cuh"

namespace jaxkern::hopper {

// The threads that fill in tickets: those of the first warpgroup, less its first warp.
inline constexpr int kClerks = kWarpgroup - 32;

template <class Loop>
struct alignas(16) Ticket {
  // These stand for the row after the last tile: for the consumer whose turn it is, and the other.
  static constexpr int kEnd = -1, kAfterEnd = -2;

  Affine terms[Loop::kColumns];
  float row_scales[Loop::kRows];
  int row;
  int column;
  cutlass::arch::ClusterBarrier filled;
  cutlass::arch::ClusterBarrier used;

  __device__ void init() {
    filled.init(kClerks);
    used.init(kWarpgroup);
  }
};

// The clerks call this. Consumers get their tickets by turns.
template <class Loop, class Tiles>
__device__ __forceinline__ void hand_out_tickets(const Product& product, Tiles& tile,
                                                 Ticket<Loop> (&tickets)[2]) {
  constexpr int kShare = ceil_div(std::max(Loop::kRows, Loop::kColumns), kClerks);
  const int clerk = threadIdx.x - 32;
  unsigned count = 0;
  const auto hand_out = [&](int row, int column, auto fill) {
    Ticket<Loop>& ticket = tickets[count % 2];
    ticket.used.wait(~count / 2 % 2);
    fill(ticket);
    if (clerk == 0) ticket.row = row, ticket.column = column;
    ticket.filled.arrive();
    ++count;
  };
#pragma unroll 1
  for (; !tile.done(); tile.next()) {
    const int row = tile.row, column = tile.column;
    hand_out(row, column, [&](Ticket<Loop>& ticket) {
      ProductTerms terms[kShare];
      float row_scales[kShare];
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        terms[i] = ProductTerms(product, column + i * kClerks + clerk);
        row_scales[i] = ProductTerms::row_scale(product, row + i * kClerks + clerk);
      }
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        const int mine = i * kClerks + clerk;
        if (mine < Loop::kColumns) ticket.terms[mine] = terms[i].decode(product);
        if (mine < Loop::kRows) ticket.row_scales[mine] = row_scales[i];
      }
    });
  }
  hand_out(Ticket<Loop>::kEnd, 0, [](auto&) {});
  hand_out(Ticket<Loop>::kAfterEnd, 0, [](auto&) {});
}

// The scales and the bias. The warp's rows start `below` the top of the tile.
template <class Loop>
__device__ __forceinline__ auto apply_ticket(const typename Loop::Slab (&sums)[Loop::kSlabs],
                                             const Ticket<Loop>& ticket, int below,
                                             const Product& product) {
  using Values = Fragment<Loop::kSlabs, Loop::kColumns>;
  constexpr bool kInt8 = Loop::kDType == DType::kI8;
  Values values;
#pragma unroll
  for (int s = 0; s < Loop::kSlabs; ++s) {
#pragma unroll
    for (int i = 0; i < Loop::kColumns / 2; ++i) {
      values.at[s][i] = static_cast<std::conditional_t<kInt8, int32_t, float>>(sums[s][i]);
    }
  }
  // A branch would make int8's conversion spill.
  if (kInt8 || (Loop::kDType == DType::kF8 && product.x.scales.row_stride)) {
    const auto scales =
        Values::PerRow::of([&](int r) { return ticket.row_scales[below + Values::row(r)]; });
    values.each([&](float& value, int r) { value *= scales[r]; });
    values.apply(ticket.terms);
    pin(values.at);  // If the branches joined before `apply`, both would issue the products.
  } else {
    values.apply(ticket.terms);
  }
  return values;
}

}  // namespace jaxkern::hopper

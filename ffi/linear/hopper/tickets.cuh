// A ticket tells a consumer warpgroup where its next tile is, and holds that tile's scales and
// bias.
#pragma once

#include <cutlass/arch/barrier.h>

#include "common/hopper/wgmma.cuh"
#include "linear/hopper/schedule.cuh"
#include "linear/output_stage.cuh"

namespace jaxkern::hopper {

// The threads that fill in tickets: those of the first warpgroup, less its first warp.
inline constexpr int kClerks = kWarpgroup - 32;

// The base of an `Output` whose tiles lie on a grid, and need nothing more from the clerks.
struct PlainTiles {
  static constexpr bool kReadsTiles = false;  // Whether they are listed in global memory.

  struct Notes {};

  template <int kRows, class Params>
  __device__ static auto stretches(const Product& product, const Params&) {
    return RealStretches<kRows>(product);
  }

  template <class Params, class Tile>
  __device__ static void take_notes(const Params&, Notes&, const Tile&, int clerk) {}
};

template <class Loop, class Output>
struct alignas(16) Ticket {
  // These stand for the row after the last tile: for the consumer whose turn it is, and the other.
  static constexpr int kEnd = -1, kAfterEnd = -2;

  Affine terms[Loop::kColumns];
  float row_scales[Loop::kRows];
  [[no_unique_address]] typename Output::Notes notes;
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
template <class Loop, class Output, class Tiles>
__device__ __forceinline__ void hand_out_tickets(const Product& product,
                                                 const typename Output::Params& output, Tiles& tile,
                                                 Ticket<Loop, Output> (&tickets)[2]) {
  constexpr int kShare = ceil_div(std::max(Loop::kRows, Loop::kColumns), kClerks);
  const int clerk = threadIdx.x - 32;
  unsigned count = 0;
  const auto hand_out = [&](int row, int column, auto fill) {
    Ticket<Loop, Output>& ticket = tickets[count % 2];
    ticket.used.wait(~count / 2 % 2);
    fill(ticket);
    if (clerk == 0) ticket.row = row, ticket.column = column;
    ticket.filled.arrive();
    ++count;
  };
#pragma unroll 1
  for (; !tile.done(); tile.next()) {
    const int row = tile.row, column = tile.column;
    hand_out(row, column, [&](Ticket<Loop, Output>& ticket) {
      ProductTerms terms[kShare];
      float row_scales[kShare];
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        terms[i] = ProductTerms(product, Loop::weight_row(product, column, i * kClerks + clerk));
        row_scales[i] = ProductTerms::row_scale(product, row + i * kClerks + clerk);
      }
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        const int mine = i * kClerks + clerk;
        if (mine < Loop::kColumns) ticket.terms[mine] = terms[i].decode(product);
        if (mine < Loop::kRows) ticket.row_scales[mine] = row_scales[i];
      }
      Output::take_notes(output, ticket.notes, tile, clerk);
    });
  }
  hand_out(Ticket<Loop, Output>::kEnd, 0, [](auto&) {});
  hand_out(Ticket<Loop, Output>::kAfterEnd, 0, [](auto&) {});
}

// A warp's sums of a tile, with the ticket that turns them into values. Its rows start `below` the
// top of the tile.
template <class Loop, class Output>
struct TileSums {
  static constexpr bool kInt8 = Loop::kDType == DType::kI8;

  const typename Loop::Slab (&sums)[Loop::kSlabs];
  const Ticket<Loop, Output>& ticket;
  const Product& product;
  int below;

  // Calls `f(scale)`, where `scale(values, first)` applies the scales and the bias to a Fragment of
  // the columns from `first`.
  template <class F>
  __device__ __forceinline__ void with_scales(F f) const {
    using Rows = Fragment<Loop::kSlabs, Loop::kColumns>;
    // A branch would make int8's conversion spill.
    if (kInt8 || (Loop::kDType == DType::kF8 && product.x.scales.row_stride)) {
      const auto scales =
          Rows::PerRow::of([&](int r) { return ticket.row_scales[below + Rows::row(r)]; });
      f([&](auto& values, int first) {
        values.each([&](float& value, int r) { value *= scales[r]; });
        values.apply(ticket.terms + first);
        pin(values.at);  // If the branches joined before `apply`, both would issue the products.
      });
    } else {
      f([&](auto& values, int first) { values.apply(ticket.terms + first); });
    }
  }

  template <int kColumns>
  __device__ __forceinline__ auto unscaled(int first) const {
    Fragment<Loop::kSlabs, kColumns> values;
#pragma unroll
    for (int s = 0; s < Loop::kSlabs; ++s) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        values.at[s][i] =
            static_cast<std::conditional_t<kInt8, int32_t, float>>(sums[s][first / 2 + i]);
      }
    }
    return values;
  }

  __device__ __forceinline__ auto values() const {
    auto all = unscaled<Loop::kColumns>(0);
    with_scales([&](auto scale) { scale(all, 0); });
    return all;
  }
};

}  // namespace jaxkern::hopper

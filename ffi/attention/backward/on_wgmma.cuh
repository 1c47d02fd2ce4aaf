// The backward pass on Hopper. The warpgroups of a multiprocessor hide each other's waits.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "attention/backward/kernel.cuh"
#include "attention/hopper/products.cuh"

namespace jaxkern::backward {

template <DType T, int kHeadDim>
struct Wgmma {
  static constexpr DType kDType = T;
  static constexpr int kDim = kHeadDim;
  static constexpr int kMostShared = hopper::kSharedBytes;

  template <int kRows>
  using Matrix = hopper::Tile<kRows, 2 * kDim>;

  // Lets wgmma see what this thread has copied.
  __device__ static void publish() { cute::tma_store_fence(); }

  template <int N, class Own, class Tile>
  __device__ __forceinline__ static void start_scores(Scores<N>& scores, const Own& own,
                                                      const Tile& tile) {
    const uint64_t left = own.operand();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      hopper::multiply<Element>(scores, step > 0, Tile::across(tile.operand(), step),
                                Own::across(left, step));
    }
    cute::warpgroup_commit_batch();
  }

  template <int kPending, int N>
  __device__ __forceinline__ static void wait(Scores<N>& scores) {
    cute::warpgroup_wait<kPending>();
    hopper::pin(scores);
  }

  template <class Term, class... More>
  __device__ __forceinline__ static void add(const Term& term, const More&... more) {
    constexpr int kSteps = sizeof(term.left) / sizeof(Scores<2>);
    hopper::LeftOperand<16 * kSteps> left;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const float* pair = &term.left[i / 2][i % 2 * 2];
      left[i / 4][i % 4] = encode_pair<T>(pair[0], pair[1]);
    }
    hopper::pin(left), hopper::pin(term.sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* a = left[step];
      hopper::multiply<Element, cute::SM90::GMMA::Major::MN>(
          term.sums, true, from_row(term.right, 16 * step), a[0], a[1], a[2], a[3]);
    }
    cute::warpgroup_commit_batch();
    if constexpr (sizeof...(More) > 0) {
      add(more...);
    } else {
      cute::warpgroup_wait<0>();
    }
    hopper::pin(term.sums);
  }

 private:
  using Element = hopper::CuteElement<T>;

  template <class Tile>
  __device__ __forceinline__ static uint64_t from_row(const Tile& tile, int row) {
    return hopper::advanced(tile.operand(), row * Tile::kRowBytes);
  }
};

template <DType T>
cudaError_t on_wgmma(const AttentionBackwardArgs& args, Stream stream) {
  return args.head_dim <= 64 ? launch<Shape<Wgmma<T, 64>, 64, 3>>(args, stream)
                             : launch<Shape<Wgmma<T, 128>, 64, 2>>(args, stream);
}

}  // namespace jaxkern::backward

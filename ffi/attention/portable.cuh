// Attention on mma.sync, for compute capability 8.0 and later.
//
// A block takes a run of queries of one head and walks over tiles of keys. Q, K and V
// are zero in shared memory beyond their lengths and beyond head_dim, so that nothing from padding,
// not even NaN, enters a product.
#pragma once

#include "attention/blocks.cuh"
#include "attention/output.cuh"
#include "attention/score_rule.cuh"

namespace jaxkern {

// A warp has `kTilesEach` tiles of 16 queries. `kBlocks` blocks share a multiprocessor's registers.
template <class MathPolicy, int kHeadDim, int kTilesEach, int kKeyTile, int kBlocksEach, int kWarps>
struct AttentionShape {
  using Math = MathPolicy;
  static constexpr int kDim = kHeadDim;
  static constexpr int kChunks = kDim * Math::kBytes / 16;
  static constexpr int kTiles = kTilesEach;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kQueries = 16 * kTiles * kWarps;
  static constexpr int kKeys = kKeyTile;
  static constexpr int kBlocks = kBlocksEach;

  union Shared {
    struct {
      Row<kChunks> query[kQueries];
      Row<kChunks> key[2][kKeys];
      Row<kChunks> value[2][kKeys];
      float terms[kTermKeys];
    } in;
    float out[kWarps][16][kDim + 8];
  };
};

template <int kThreads, int kRows, int kPadded>
__device__ __forceinline__ void start_copy(cute::uint128_t (&tile)[kRows][kPadded],
                                           const HeadRows& head, int first) {
  start_rows<kThreads, kRows, kPadded - 1>(
      head, first, [&](int row, int chunk) -> auto& { return tile[row][chunk]; });
}

template <class Shape, bool kPairwise>
__global__ void __launch_bounds__(Shape::kThreads,
                                  Shape::kBlocks - (kPairwise && Shape::kBlocks > 2))
    attention_kernel(const __grid_constant__ AttentionArgs args, const __grid_constant__ Runs runs,
                     Overlap overlap) {
  using Math = typename Shape::Math;
  constexpr int kTiles = Shape::kTiles, kKeys = Shape::kKeys, kTermTiles = kTermKeys / kKeys;
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(memory);

  if (args.query_lengths || args.key_lengths || args.segments) overlap.wait();
  const Run run = runs.at(args, blockIdx.x);
  const RunRows rows{args, run, Math::kBytes};
  overlap.wait_and_admit_next();
  const ScoreRule rule(args, run);
  const int warp = threadIdx.x / 32, warp_query = run.queries.first + warp * 16 * kTiles;
  const auto start_keys = [&](int key, int slot) {
    if (key < run.keys.end) {
      start_copy<Shape::kThreads>(shared.in.key[slot], rows.keys(), key);
      start_copy<Shape::kThreads>(shared.in.value[slot], rows.values(), key);
    }
    cute::cp_async_fence();
  };
  if (run.keys.first < run.keys.end)
    start_copy<Shape::kThreads>(shared.in.query, rows.queries(), run.queries.first);
  start_keys(run.keys.first, 0);
  const float factor = static_factor(args.out);

  OnlineSoftmax softmax[kTiles];
  float out[kTiles][Shape::kDim / 8][4] = {};
  unsigned tile = 0;
  for (int key = run.keys.first; key < run.keys.end; key += kKeys, ++tile) {
    start_keys(key + kKeys, (tile + 1) % 2);
    if (tile % kTermTiles == 0) rule.fill_terms<kKeys>(shared.in.terms, key);
    cute::cp_async_wait<1>();
    __syncthreads();
    float* terms = shared.in.terms + tile % kTermTiles * kKeys;
    if (args.segments) {
      const auto chunk = [&](int c) -> uint4& {
        return reinterpret_cast<uint4&>(shared.in.value[tile % 2][threadIdx.x][c]);
      };
      if (threadIdx.x < kKeys && clear_if_poison<Math::kDType, Shape::kChunks>(chunk)) {
        terms[threadIdx.x] = kPoison;
      }
      __syncthreads();
    }

    if (warp_query < run.queries.end) {
      Scores<kKeys / 8> scores[kTiles] = {};
      multiply_keys<Math, Shape::kChunks>(scores, shared.in.query + warp * 16 * kTiles,
                                          shared.in.key[tile % 2]);
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        rule.apply<kPairwise>(scores[m], warp_query + 16 * m, key, terms);
        if (args.segments) hide(scores[m], run.spans(args, warp_query + 16 * m), key);
        softmax[m].update(scores[m], out[m]);
      }
      add_values<Math>(out, scores, shared.in.value[tile % 2]);
    }
    __syncthreads();  // The next copy, the next terms and the staged result overwrite this tile.
  }

#pragma unroll
  for (int m = 0; m < kTiles; ++m) {
    write_rows<Math, Shape::kDim>(args, run, warp_query + 16 * m, softmax[m], out[m], factor,
                                  shared.out[warp]);
  }
}

template <class Math, int kDim, int kTiles, int kKeys, int kBlocks, int kWarps = 4>
cudaError_t launch_attention(const AttentionArgs& args, Stream stream) {
  using Shape = AttentionShape<Math, kDim, kTiles, kKeys, kBlocks, kWarps>;
  constexpr int kBytes = sizeof(typename Shape::Shared);
  static_assert(kBytes <= kPortableSharedBytes);
  return launch_runs(attention_kernel<Shape, false>, attention_kernel<Shape, true>, args,
                     Shape::kQueries, Shape::kThreads, kBytes, stream);
}

}  // namespace jaxkern

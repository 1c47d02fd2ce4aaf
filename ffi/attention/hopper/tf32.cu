// Attention on float32 in TF32, with wgmma. Each warpgroup of a block takes 64 queries.
//
// For TF32, wgmma neither rounds nor transposes. So tiles pass through registers on their way to
// shared memory, where that costs little: a thread rounds a patch of 4 tokens by 4 channels, and
// stores a patch of V by channel. Keys and channels take the orders of the portable kernel's
// add_values. Whatever lies beyond a length or beyond head_dim is stored as zero.
//
// Warpgroups start their first product in turn, so that the softmax of one runs under the products
// of the others. With three stages they need not wait for each other at the end of a tile.
#include <cutlass/arch/barrier.h>

#include <algorithm>

#include "attention/blocks.cuh"
#include "attention/hopper/products.cuh"
#include "attention/output.cuh"
#include "attention/score_rule.cuh"

namespace jaxkern::hopper {
namespace {

constexpr int kTile = 64;  // Queries of a warpgroup, and keys of a step.

template <int kRows, int kColumns>
using Operand = Tile<kRows, sizeof(float) * kColumns>;

// One wgmma takes 8 columns.
template <class Matrix>
__device__ __forceinline__ uint64_t at_step(const Matrix& matrix, int step) {
  return Matrix::across(descriptor(&matrix, 0), step);
}

// A thread's share of successive tiles of a head. A patch is 4 channels of the even or the odd
// tokens among eight. Those of one thread lie `kApart` tokens apart.
template <int kDim, int kThreads>
class Patches {
 public:
  __device__ Patches(unsigned thread, const HeadRows& head, int first)
      : thread_(kDim > 64 ? opaque(thread) : thread),
        source_(head.data + (first + token()) * head.stride + chunk() * 16),
        rows_(chunk() * 16 < head.bytes ? head.end - first - token() : 0) {}

  __device__ __forceinline__ void load_next(int64_t stride) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const int row = i / 4 * kApart + i % 4 * 2;
      const uint4 four =
          row < rows_ ? __ldg(reinterpret_cast<const uint4*>(source_ + row * stride)) : uint4{};
      words_[i] = {four.x, four.y, four.z, four.w};
    }
    source_ += kTile * stride;
    rows_ -= kTile;
  }

  __device__ __forceinline__ void store(Operand<kTile, kDim>& tile) const {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      tile.at(token() + i / 4 * kApart + i % 4 * 2, 16 * chunk()) = {at(i, 0), at(i, 1), at(i, 2),
                                                                     at(i, 3)};
    }
  }

  __device__ __forceinline__ void store_transposed(Operand<kDim, kTile>& tile) const {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const int first = i / 4 * 4, c = i % 4;
      tile.at(chunk() / 8 * 32 + 8 * c + chunk() % 8,
              16 * (thread_ / kChunks + i / 4 * kApart / 4)) = {at(first, c), at(first + 1, c),
                                                                at(first + 2, c), at(first + 3, c)};
    }
  }

 private:
  static constexpr unsigned kChunks = kDim / 4, kApart = 4 * kThreads / kChunks,
                            kCount = kTile / kApart;

  __device__ unsigned chunk() const { return thread_ % kChunks; }
  __device__ int token() const { return thread_ / kChunks / 2 * 8 + thread_ / kChunks % 2; }
  __device__ uint32_t at(int row, int channel) const { return Tf32::round(words_[row][channel]); }

  const unsigned thread_;  // Opaque only where there are registers to keep its addresses in.
  const char* source_;
  int rows_;
  Words<4> words_[4 * kCount];
};

template <int kDim, int kGroups>
struct Shared {
  static constexpr int kStages = kDim > 64 ? 2 : 3;
  union {
    struct {
      Operand<kTile, kDim> query[kGroups];
      Operand<kTile, kDim> key[kStages];
      Operand<kDim, kTile> value[kStages];
      float terms[2][kTermKeys];
    } in;
    float out[kGroups * kWarpgroup / 32][16][kDim + 8];
  };
  cutlass::arch::ClusterBarrier stored;  // A phase ends when a tile is whole.
};

// A block has no other beside it to hide its start. So as it ends, it calls into L2 what the block
// that is about to start reads first: a row of Q, or of its first keys or values, for each thread.
template <int kQueries, int kBlocks>
__device__ __forceinline__ void prefetch_successor(const AttentionArgs& args, const Runs& runs) {
  unsigned multiprocessors;
  asm("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
  const unsigned block = blockIdx.x + multiprocessors * kBlocks;
  if (block >= gridDim.x) return;
  const Run next = runs.at(args, block);
  const RunRows rows{args, next, Tf32::kBytes};
  const int other = threadIdx.x - kQueries;
  const HeadRows head = other < 0 ? rows.queries() : other % 2 ? rows.values() : rows.keys();
  const int row = other < 0 ? next.queries.first + threadIdx.x : next.keys.first + other / 2;
  if (row >= head.end) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(head.data + row * head.stride),
               "r"(head.bytes));
}

template <int kDim, int kGroups, int kBlocks, bool kPairwise>
__global__ void __launch_bounds__(kGroups* kWarpgroup, kBlocks)
    tf32_attention_kernel(const __grid_constant__ AttentionArgs args,
                          const __grid_constant__ Runs runs, Overlap overlap) {
  constexpr unsigned kThreads = kGroups * kWarpgroup;
  constexpr unsigned kStages = Shared<kDim, kGroups>::kStages;
  constexpr int kTermTiles = kTermKeys / kTile;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kDim, kGroups>*>(memory);

  overlap.wait_and_admit_next();
  auto& stored = shared.stored;
  if (threadIdx.x == 0) stored.init(kThreads / 32);
  __syncthreads();

  const Run run = runs.at(args, blockIdx.x);
  const RunRows rows{args, run, Tf32::kBytes};
  const ScoreRule rule(args, run);
  const int warp = uniform(threadIdx.x / 32), group = warp / 4;
  const int group_query = run.queries.first + group * kTile,
            warp_query = run.queries.first + warp * 16;

  // One half of the block moves K, and the other V.
  const bool moves_keys = group < kGroups / 2;
  Patches<kDim, kThreads / 2> patches(threadIdx.x % (kThreads / 2),
                                      moves_keys ? rows.keys() : rows.values(), run.keys.first);
  const auto store_tile = [&](unsigned tile, int key) {
    moves_keys ? patches.store(shared.in.key[tile % kStages])
               : patches.store_transposed(shared.in.value[tile % kStages]);
    if (tile % kTermTiles == 0) rule.fill_terms<kTile>(shared.in.terms[tile / kTermTiles % 2], key);
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) stored.arrive();
    patches.load_next(args.key_strides.token);
  };

  Patches<kDim, kWarpgroup> queries(threadIdx.x % kWarpgroup, rows.queries(), group_query);
  queries.load_next(args.query_strides.token);
  patches.load_next(args.key_strides.token);
  queries.store(shared.in.query[group]);
  store_tile(0, run.keys.first);

  using Turn = cutlass::arch::NamedBarrier;
  const auto pass_turn = [&] { Turn::arrive(2 * kWarpgroup, (group + 1) % kGroups); };
  if (group == kGroups - 1) pass_turn();

  OnlineSoftmax softmax;
  float out[kDim / 8][4] = {};
  unsigned tile = 0;
  for (int key = run.keys.first; key < run.keys.end; key += kTile, ++tile) {
    // Every warp has stored its part of this tile, and so is done with the one two before it.
    stored.wait(tile % 2);
    if (kStages == 2) __syncthreads();
    if (key + kTile < run.keys.end) store_tile(tile + 1, key + kTile);

    Turn::sync(2 * kWarpgroup, group);
    if (group_query < run.queries.end && key - (group_query + kTile - 1) <= args.window_right &&
        group_query - (key + kTile - 1) <= args.window_left) {
      Scores<kTile / 8> scores;
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kDim / 8; ++step) {
        multiply<cute::tfloat32_t>(scores, step > 0, at_step(shared.in.key[tile % kStages], step),
                                   at_step(shared.in.query[group], step));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      pin(scores);
      pass_turn();

      const float* terms = shared.in.terms[tile / kTermTiles % 2] + tile % kTermTiles * kTile;
      rule.apply<kPairwise>(scores, warp_query, key, rule.has_terms(key + kTile) ? terms : nullptr);
      softmax.update(scores, out);
      uint32_t weights[kTile / 8][4];
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) {
        weights[i / 4][i % 4] = Tf32::round(__float_as_uint(scores[i / 4][i % 2 * 2 + i / 2 % 2]));
      }

      pin(weights), pin(out);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kTile / 8; ++step) {
        const uint32_t* p = weights[step];
        multiply<cute::tfloat32_t>(out, true, at_step(shared.in.value[tile % kStages], step), p[0],
                                   p[1], p[2], p[3]);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      pin(out);
    } else {
      pass_turn();
    }
  }
  prefetch_successor<kGroups * kTile, kBlocks>(args, runs);
  if (group == 0) Turn::sync(2 * kWarpgroup, 0);  // Takes the last turn, which nobody needs.
  __syncthreads();                                // The staged result overwrites the tiles.
  write_rows<Tf32, kDim>(args, run, warp_query, softmax, out, static_factor(args.out),
                         shared.out[warp]);
}

template <int kDim, int kGroups, int kBlocks>
cudaError_t launch(const AttentionArgs& args, Stream stream) {
  return launch_runs(tf32_attention_kernel<kDim, kGroups, kBlocks, false>,
                     tf32_attention_kernel<kDim, kGroups, kBlocks, true>, args, kGroups * kTile,
                     kGroups * kWarpgroup, sizeof(Shared<kDim, kGroups>), stream);
}

}  // namespace

cudaError_t attention_in_tf32(const AttentionArgs& args, Stream stream) {
  // With few tiles, a block's start and end outweigh the faster products. Only the portable
  // kernel keeps segments apart.
  if (std::min(args.queries, args.keys) < 3 * kTile || args.segments) {
    return attention_on_floats(args, stream);
  }
  if (args.head_dim <= 32) return launch<32, 2, 2>(args, stream);
  if (args.head_dim <= 64) return launch<64, 4, 1>(args, stream);
  return launch<128, 2, 1>(args, stream);
}

}  // namespace jaxkern::hopper

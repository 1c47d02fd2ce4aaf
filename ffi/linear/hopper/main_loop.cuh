// The Hopper matmul's main loop: the copy engine fills a ring of stages, and wgmma empties it.
//
// It knows nothing of which tiles are computed or what becomes of the sums, so every fusion can
// share it. One warp calls `load` for each tile, and one warpgroup calls `multiply`, in the same
// order. A stage holds 128 bytes of depth for both operands, whatever their dtype.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <utility>

#include "common/operands.h"
#include "common/wgmma.cuh"

namespace jaxkern::hopper {

inline constexpr int kStageDepthBytes = kSwizzleBytes;

template <DType T>
using CuteElement =
    std::conditional_t<byte_width(T) == 1,
                       std::conditional_t<T == DType::kI8, int8_t, cute::float_e4m3_t>,
                       std::conditional_t<T == DType::kBF16, cute::bfloat16_t, cute::half_t>>;

// With kPromote, sums leave the tensor core's short float8 accumulator after every two stages.
template <DType kInput, int kTileRows, int kTileColumns, int kStages, bool kPromote>
class MainLoop {
 public:
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kSlabs = kRows / 64;  // One wgmma covers 64 rows, 16 for each warp.

  // A thread's part of one slab, as strips side by side; see output_stage.cuh.
  using Slab = std::conditional_t<kInput == DType::kI8, uint32_t, float>[kColumns / 2];

  struct alignas(1024) Ring {  // The swizzle repeats every 1,024 bytes.
    uint8_t x[kStages][kRows * kStageDepthBytes];
    uint8_t weight[kStages][kColumns * kStageDepthBytes];
  };

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];

    // One thread calls this, before a barrier across the cluster.
    __device__ void init(int cluster) {
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(1);
        // Each block writes into the others' stages, so it waits for their warps too.
        empty[stage].init(cluster * kWarpgroup / 32);
      }
      cutlass::arch::fence_barrier_init();
    }
  };

  __device__ MainLoop(Ring& ring, Barriers& barriers, int depth, int cluster)
      : ring_(ring),
        barriers_(barriers),
        steps_(ceil_div(depth * byte_width(kInput), kStageDepthBytes)),
        cluster_(cluster) {}

  // `x` has boxes of kRows rows. `weight` has boxes of kColumns / cluster: each block loads its
  // share for the whole cluster.
  __device__ __forceinline__ void load(const CUtensorMap& x, const CUtensorMap& weight, int row,
                                       int column) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int share = cute::block_rank_in_cluster() * (kColumns / cluster_);
    for (int step = 0; step < steps_; ++step, advance()) {
      barriers_.empty[stage_].wait(phase_ ^ 1);
      if (cute::elect_one_sync()) {
        barriers_.full[stage_].arrive_and_expect_tx((kRows + kColumns) * kStageDepthBytes);
        auto* full = reinterpret_cast<uint64_t*>(&barriers_.full[stage_]);
        const int byte = step * kStageDepthBytes;
        cute::SM90_TMA_LOAD_2D::copy(&x, full, kHint, ring_.x[stage_], byte, row);
        if (cluster_ == 1) {
          cute::SM90_TMA_LOAD_2D::copy(&weight, full, kHint, ring_.weight[stage_], byte, column);
        } else {
          cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&weight, full, (1 << cluster_) - 1, kHint,
                                                 ring_.weight[stage_] + share * kStageDepthBytes,
                                                 byte, column + share);
        }
      }
      __syncwarp();
    }
  }

  // Adds a tile's product to `sums`. `issued` runs once the tensor cores have all of its work.
  template <class Issued>
  __device__ __forceinline__ void multiply(Slab (&sums)[kSlabs], Issued issued) {
    if constexpr (kPromote) {
      Slab partial = {};
#pragma unroll 1
      for (int step = 0; step + 2 <= steps_; step += 2) multiply_and_promote<2>(sums, partial);
      if (steps_ % 2) multiply_and_promote<1>(sums, partial);
      issued();
    } else {
      int previous = 0;
      for (Slab& slab : sums) pin(slab);
#pragma unroll 1
      for (int step = 0; step < steps_; ++step) {
        const int stage = acquire();
        cute::warpgroup_arrive();
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
#pragma unroll
          for (int s = 0; s < kSlabs; ++s) issue(sums[s], stage, s, part, true);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (step > 0) release(previous);
        previous = stage;
      }
      issued();
      cute::warpgroup_wait<0>();
      for (Slab& slab : sums) pin(slab);
      release(previous);
    }
  }

  // Passes over a tile that another warpgroup multiplies. That one must have taken its stages
  // before this one multiplies again, because a barrier's phase is a single bit.
  __device__ void skip() {
    const unsigned position = stage_ + steps_;
    stage_ = position % kStages;
    phase_ ^= position / kStages % 2;
  }

 private:
  static constexpr int kPartBytes = 32;  // The depth of one wgmma.
  static constexpr int kParts = kStageDepthBytes / kPartBytes;

  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<
                        CuteElement<kInput>, CuteElement<kInput>,
                        std::conditional_t<kInput == DType::kI8, int32_t, float>,
                        cute::tuple<cute::Int<64>, cute::Int<kColumns>, cute::Int<32>>>());

  __device__ void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  __device__ int acquire() {
    const int stage = stage_;
    barriers_.full[stage].wait(phase_);
    advance();
    return stage;
  }

  __device__ void release(int stage) {
    const int lane = threadIdx.x % 32;
    barriers_.empty[stage].arrive(lane, lane < cluster_);
  }

  __device__ __forceinline__ void issue(Slab& sums, int stage, int slab, int part, bool add) {
    const int byte = part * kPartBytes;
    const uint64_t x = descriptor(ring_.x[stage], slab * 64 * kStageDepthBytes + byte);
    const uint64_t weight = descriptor(ring_.weight[stage], byte);
    using cute::SM90::GMMA::ScaleOut;
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      Atom::fma(x, weight, sums[kIndex]..., add ? ScaleOut::One : ScaleOut::Zero);
    }(std::make_integer_sequence<int, kColumns / 2>{});
  }

  template <int kSteps>
  __device__ __forceinline__ void multiply_and_promote(Slab (&sums)[kSlabs], Slab& partial) {
    int stages[kSteps];
    for (int& stage : stages) stage = acquire();
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      pin(partial);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kSteps * kParts; ++i) {
        issue(partial, stages[i / kParts], s, i % kParts, i > 0);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      pin(partial);
      if (s == kSlabs - 1) {
        for (int stage : stages) release(stage);
      }
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) sums[s][i] += partial[i];
      pin(sums[s]);
    }
  }

  Ring& ring_;
  Barriers& barriers_;
  const int steps_;
  const int cluster_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace jaxkern::hopper

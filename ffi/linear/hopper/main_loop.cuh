// The Hopper matmul's main loop: the copy engine fills a ring of stages, and wgmma empties it.
//
// It knows nothing of which tiles are computed or what becomes of the sums, so every fusion can
// share it. One warp calls `load` for each tile, and one warpgroup calls `multiply`, in the same
// order. A stage holds 128 bytes of depth for both operands, whatever their dtype.
#pragma once

#include <cutlass/arch/barrier.h>

#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <utility>

#include "common/hopper/tensor_map.h"
#include "common/hopper/wgmma.cuh"
#include "linear/linear.h"

namespace jaxkern::hopper {

inline constexpr int kStageDepthBytes = kSwizzleBytes;
inline constexpr int kMaxStages = 12;

// The copy engine is slow to fill rows beyond a matrix with zeros. So the last tile has a map of
// its own, whose box holds only the rows that are left. The rest of its stage gives arbitrary sums.
struct Edge {
  int row;
  int bytes;
};

using Maps = CUtensorMap[2];  // For the other tiles, and for the last.

struct LoopPlan {
  int steps;  // The stages that a tile passes through.
  Divisor stages;
  int cluster;
  // The blocks that take turns at loading their common operand for each other: all, or one.
  Divisor sharers;
  Edge x;
  Edge weight;
};

struct Operands {
  Maps x;
  Maps weight;
};

struct LoopBarriers {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];

  // One lane of each of several warps calls this, before a barrier across the cluster.
  template <int kWarps>
  __device__ void init(const LoopPlan& plan, int warp) {
#pragma unroll
    for (int first = 0; first < kMaxStages; first += kWarps) {
      if (first + warp >= kMaxStages) break;
      full[first + warp].init(1);
      // Each block writes into the others' stages, so it waits for their warps too.
      empty[first + warp].init(plan.sharers.value() * kWarpgroup / 32);
    }
  }
};

// With kPromote, sums leave the tensor core's short float8 accumulator after every two stages. The
// weight may be kStacked matrices, from each of which a tile takes an equal, whole share.
template <DType kInput, int kTileRows, int kTileColumns, bool kPromote, int kStacked = 1>
class MainLoop {
 public:
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kSlabs = kRows / 64;  // One wgmma covers 64 rows, 16 for each warp.
  static constexpr DType kDType = kInput;

  // Whether `multiply` seems to read the old sums, so that a caller can keep its values in their
  // registers. Otherwise the compiler spills while it converts integers. Floats are faster without.
  static constexpr bool kHoldsSums = kInput == DType::kI8 && kStacked == 1;

  // A thread's part of one slab, in the order of a Fragment.
  using Slab = std::conditional_t<kInput == DType::kI8, uint32_t, float>[kColumns / 2];

  // Completes a plan that has its cluster and its sharers. Tiles start on multiples of `row_step`.
  static cudaError_t fit(LoopPlan& plan, Operands& operands, const Product& product, int row_step,
                         int ring_bytes) {
    const int depth_bytes = product.depth * byte_width(kInput);
    plan.steps = ceil_div(depth_bytes, kStageDepthBytes);
    plan.stages = std::min(ring_bytes / kStageBytes, kMaxStages);
    const auto tiled = [&](Maps& maps, Edge& edge, const Source& source, int rows, int tile_rows,
                           int step) {
      edge.row = (rows - 1) / step * step;
      edge.bytes = (rows - edge.row) * kStageDepthBytes;
      const auto map = [&](CUtensorMap& map, int box_rows) {
        return describe(map, source.data,
                        {{depth_bytes, kStageDepthBytes}, {rows, box_rows, depth_bytes}});
      };
      return first_error({map(maps[0], tile_rows), map(maps[1], rows - edge.row)});
    };
    const auto stacked = [&](Maps& maps) {
      const int64_t rows = product.columns / kStacked;
      const cudaError_t status = describe(maps[0], product.weight.data,
                                          {{depth_bytes, kStageDepthBytes},
                                           {rows, kColumns / kStacked, depth_bytes},
                                           {kStacked, kStacked, rows * depth_bytes}});
      maps[1] = maps[0];
      return status;
    };
    return first_error({tiled(operands.x, plan.x, product.x, product.rows, kRows, row_step),
                        kStacked > 1 ? stacked(operands.weight)
                                     : tiled(operands.weight, plan.weight, product.weight,
                                             product.columns, kColumns, kColumns)});
  }

  // The row of the weight that gives column `i` of the tile at `column`.
  __device__ static int weight_row(const Product& product, unsigned column, unsigned i) {
    constexpr unsigned kShare = kColumns / kStacked;
    if (kStacked == 1) return column + i;
    return i / kShare * (product.columns / kStacked) + column / kStacked + i % kShare;
  }

  // `ring` starts on a multiple of 1,024 bytes, after which the swizzle repeats.
  __device__ MainLoop(const LoopPlan& plan, uint8_t* ring, LoopBarriers& barriers)
      : plan_(plan), ring_(ring), barriers_(barriers) {}

  // For a cluster whose tiles lie below each other, and have the weight in common.
  __device__ __forceinline__ void load(const Operands& operands, int row, int column) {
    load_steps(x_at(operands, row), weight_at(operands, column), [](int) {});
  }

  // For a cluster whose tiles lie side by side. It is the only reader of its x, which therefore
  // comes from DRAM, behind the output stage's traffic. So a cluster that shares its loads of x
  // calls them into L2 some steps early.
  __device__ __forceinline__ void load(const Operands& operands, int row, int column,
                                       int next_row) {
    const auto prefetch = [&](int step) {
      step += min(kStepsAhead, plan_.steps);
      const bool within = step < plan_.steps;
      const Operand x = x_at(operands, within ? row : next_row);
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(
          x.map, (within ? step : step - plan_.steps) * kStageDepthBytes, x.first_row);
    };
    load_steps(weight_at(operands, column), x_at(operands, row), prefetch);
  }

  // A block must not leave while another can still arrive at its barriers.
  __device__ void drain() {
    if (plan_.sharers.value() == 1) return;
#pragma unroll 1
    for (int i = 0; i < plan_.stages.value(); ++i, advance())
      barriers_.empty[stage_].wait(phase_ ^ 1);
  }

  // Sets `sums` to a tile's product. `issued` runs once the tensor cores have all of its work.
  template <class Issued>
  __device__ __forceinline__ void multiply(Slab (&sums)[kSlabs], Issued issued) {
    if constexpr (kPromote) {
      Slab partial;
      for (Slab& slab : sums) {
        for (float& sum : slab) sum = 0.f;
      }
#pragma unroll 1
      for (int step = 0; step + 2 <= plan_.steps; step += 2) multiply_and_promote<2>(sums, partial);
      if (plan_.steps % 2) multiply_and_promote<1>(sums, partial);
      issued();
    } else {
      const auto start = [&](bool add) {
        const int stage = acquire();
        cute::warpgroup_arrive();
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
#pragma unroll
          for (int s = 0; s < kSlabs; ++s) issue(sums[s], stage, s, part, add || part);
        }
        cute::warpgroup_commit_batch();
        return stage;
      };
      int previous = start(kHoldsSums && plan_.steps < 0);
#pragma unroll 1
      for (int step = 1; step < plan_.steps; ++step) {
        const int stage = start(true);
        cute::warpgroup_wait<1>();
        release(std::exchange(previous, stage));
      }
      issued();
      cute::warpgroup_wait<0>();
      pin(sums);
      release(previous);
    }
  }

  // Passes over a tile that another warpgroup multiplies. That one must have taken its stages
  // before this one multiplies again, because a barrier's phase is a single bit.
  __device__ void skip() {
    const int position = stage_ + plan_.steps, laps = plan_.stages.divide(position);
    stage_ = position - laps * plan_.stages.value();
    phase_ ^= laps & 1;
  }

 private:
  static constexpr int kXBytes = kRows * kStageDepthBytes;
  static constexpr int kWeightBytes = kColumns * kStageDepthBytes;
  static constexpr int kStageBytes = kXBytes + kWeightBytes;
  static constexpr int kStepsAhead = 4;
  static constexpr int kPartBytes = 32;  // The depth of one wgmma.
  static constexpr int kParts = kStageDepthBytes / kPartBytes;

  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<
                        CuteElement<kInput>, CuteElement<kInput>,
                        std::conditional_t<kInput == DType::kI8, int32_t, float>,
                        cute::tuple<cute::Int<64>, cute::Int<kColumns>, cute::Int<32>>>());

  struct Operand {
    const CUtensorMap* map;
    int first_row;
    int offset;  // In a stage.
    int bytes;
  };

  // A tile beyond the edge loads that again.
  __device__ static Operand at(const Maps& maps, Edge edge, int row, int offset, int bytes) {
    const bool inner = row < edge.row;
    return {&maps[!inner], min(row, edge.row), offset, inner ? bytes : edge.bytes};
  }

  __device__ Operand x_at(const Operands& operands, int row) const {
    return at(operands.x, plan_.x, row, 0, kXBytes);
  }

  __device__ Operand weight_at(const Operands& operands, int column) const {
    if (kStacked > 1) return {operands.weight, column / kStacked, kXBytes, kWeightBytes};
    return at(operands.weight, plan_.weight, column, kXBytes, kWeightBytes);
  }

  template <class Copy, class... Mask>
  __device__ __forceinline__ void copy(const Operand& operand, int step, Copy, Mask... mask) const {
    const auto start = [&](auto... matrix) {
      Copy::copy(operand.map, reinterpret_cast<uint64_t*>(&barriers_.full[stage_]), mask...,
                 static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                 place(stage_) + operand.offset, step * kStageDepthBytes, operand.first_row,
                 matrix...);
    };
    kStacked > 1 && operand.offset == kXBytes ? start(0) : start();
  }

  // `shared(step)` follows each load that this block makes for its cluster.
  template <class Shared>
  __device__ __forceinline__ void load_steps(Operand own, Operand common, Shared shared) {
    const auto each_step = [&](auto load_common) {
#pragma unroll 1
      for (int step = 0; step < plan_.steps; ++step, advance()) {
        barriers_.empty[stage_].wait(phase_ ^ 1);
        if (cute::elect_one_sync()) {
          barriers_.full[stage_].arrive_and_expect_tx(own.bytes + common.bytes);
          copy(own, step, cute::SM90_TMA_LOAD{});
          load_common(step);
        }
        __syncwarp();
      }
    };
    // Two loops, because a branch in one takes as long as a small tile's wgmma.
    const int sharers = plan_.sharers.value();
    if (sharers == 1) {
      return each_step([&](int step) { copy(common, step, cute::SM90_TMA_LOAD{}); });
    }
    each_step([&](int step) {
      if (step - plan_.sharers.divide(step) * sharers != blockIdx.x) return;
      copy(common, step, cute::SM90_TMA_LOAD_MULTICAST{}, uint16_t((1 << sharers) - 1));
      shared(step);
    });
  }

  __device__ uint8_t* place(int stage) const { return ring_ + stage * kStageBytes; }

  __device__ void advance() {
    if (++stage_ == plan_.stages.value()) {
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
    const int lane = threadIdx.x % 32, sharers = plan_.sharers.value();
    barriers_.empty[stage].arrive(lane + (sharers > 1 ? 0 : blockIdx.x), lane < sharers);
  }

  __device__ __forceinline__ void issue(Slab& sums, int stage, int slab, int part, bool add) {
    const int byte = part * kPartBytes;
    const uint64_t x = descriptor(place(stage), slab * 64 * kStageDepthBytes + byte);
    const uint64_t weight = descriptor(place(stage), kXBytes + byte);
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

  const LoopPlan& plan_;
  uint8_t* const ring_;
  LoopBarriers& barriers_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace jaxkern::hopper

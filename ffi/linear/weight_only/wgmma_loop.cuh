// The main loop of the weight-only matmul on Hopper: the copy engine fills a ring with x and the
// codes. Each warpgroup dequantizes 64 columns, and hands them to wgmma in registers.
#pragma once

#include <cutlass/arch/barrier.h>

#include <algorithm>
#include <cute/arch/copy_sm90.hpp>
#include <utility>

#include "common/hopper/tensor_map.h"
#include "common/hopper/wgmma.cuh"
#include "linear/weight_only/term_window.cuh"

namespace jaxkern::weight_only {

struct LoopOperands {
  CUtensorMap x;
  CUtensorMap weight;
  int box_rows;  // Of x.
};

template <DType kInput, DType kCodes, int kTileRows, int kTileColumns>
class WgmmaLoop {
 public:
  static constexpr int kRows = kTileRows, kColumns = kTileColumns;
  static constexpr int kConsumers = kColumns / 64 * hopper::kWarpgroup;
  static constexpr int kBlocks = kColumns == 64 ? 2 : 1;  // On a multiprocessor.
  // Of a stage. A tall tile of int8 would otherwise have only two.
  static constexpr int kDepth = kCodes == DType::kI8 && kRows >= 2 * kColumns ? 64 : 128;
  static constexpr int kCodeBytes = kDepth * bit_width(kCodes) / 8;

  struct alignas(1024) Stage {
    uint8_t x[kDepth / 64][kRows * hopper::kSwizzleBytes];
    uint8_t weight[kColumns * kCodeBytes];
  };

  static constexpr int kStages =
      std::min<int>(8, (hopper::kSharedBytes / kBlocks - 3072) / sizeof(Stage));

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];

    // The first warp calls this.
    __device__ void init() {
      if (threadIdx.x >= kStages) return;
      full[threadIdx.x].init(1), empty[threadIdx.x].init(kConsumers / 32);
      cutlass::arch::fence_barrier_init();
    }
  };

  using Window = TermWindow<kInput, kCodes>;
  // For each 8 rows: this thread's two rows in its first column, and then in its second.
  using Sums = float[kRows / 8][4];

  static cudaError_t describe(LoopOperands& operands, const Product& product) {
    const int64_t x_bytes = 2 * product.depth, bytes = x_bytes * bit_width(kCodes) / 16;
    operands.box_rows = std::min(product.rows, kRows);
    return first_error({
        hopper::describe(
            operands.x, product.x.data,
            {{x_bytes, hopper::kSwizzleBytes}, {product.rows, operands.box_rows, x_bytes}}),
        hopper::describe(operands.weight, product.weight.data,
                         {{bytes, kCodeBytes}, {product.columns, kColumns, bytes}},
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
    });
  }

  // The first of a consumer's two columns. As neighbours, they can be stored together.
  __device__ static int column() { return threadIdx.x / 4 * 2; }

  __device__ WgmmaLoop(Stage* ring, Barriers& barriers) : ring_(ring), barriers_(barriers) {}

  // One thread calls this for each tile, and the consumers call `multiply`.
  __device__ __forceinline__ void load(const LoopOperands& operands, int top, int left,
                                       int first_step, int steps) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step, advance()) {
      auto& full = barriers_.full[stage_];
      barriers_.empty[stage_].wait(phase_ ^ 1);
      full.arrive_and_expect_tx(operands.box_rows * 2 * kDepth + sizeof(Stage::weight));
      const auto copy = [&](const CUtensorMap& map, void* place, int byte, int row) {
        cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&full), kHint, place, byte,
                                     row);
      };
      copy(operands.weight, ring_[stage_].weight, step * kCodeBytes, left);
#pragma unroll
      for (int i = 0; i < kDepth / 64; ++i) {
        copy(operands.x, ring_[stage_].x[i], 2 * kDepth * step + i * hopper::kSwizzleBytes, top);
      }
    }
  }

  __device__ __forceinline__ void multiply(Sums& sums, Window& window, int steps) {
    const auto release = [&](int stage) {
      if (stage >= 0 && threadIdx.x % 32 == 0) barriers_.empty[stage].arrive();
    };
    const Widening<kInput, kCodes> widen;
    const unsigned swizzle = column() * kCodeBytes / 128 % (kCodeBytes / 16);
    const unsigned place = opaque(column() * kCodeBytes + swizzle * 16);
    uint32_t weight[2][2][4];
    int previous = -1;
    hopper::pin(sums);
#pragma unroll 1
    for (int done = 0; done < steps * kDepth; done += kDepth, previous = stage_, advance()) {
      window.move_to(done);
      barriers_.full[stage_].wait(phase_);
      const Stage& stage = ring_[stage_];
      const uint64_t x = hopper::descriptor(stage.x, 0);
      Chunks chunks = read_codes(stage, place, 0);
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const Chunks codes = chunks;
        if (batch + 1 < kBatches) chunks = read_codes(stage, place, batch + 1);
        dequantize(weight[batch % 2], codes, widen, window.at(done + batch * kLeastGroup));
        hopper::pin(weight[batch % 2]);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int byte = batch / 2 * sizeof(stage.x[0]) + batch % 2 * 64 + i * 32;
          issue(sums, weight[batch % 2][i], hopper::advanced(x, byte));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (batch == 0) release(previous);
      }
    }
    cute::warpgroup_wait<0>();
    hopper::pin(sums);
    release(previous);
  }

 private:
  // A batch is two wgmma. The next one is dequantized while they run.
  static constexpr int kBatches = kDepth / kLeastGroup;
  static constexpr int kChunks = kCodeBytes / 16 / kBatches;
  using Chunks = Array<uint4, 2 * kChunks>;

  __device__ void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

  // `place` is that of the first column's first chunk. The swizzle changes with each 128 bytes.
  __device__ __forceinline__ static Chunks read_codes(const Stage& stage, unsigned place,
                                                      int batch) {
    return Chunks::of([&](int i) {
      const int h = i % 2, chunk = (batch * kChunks + i / 2) ^ h * kCodeBytes / 128;
      return reinterpret_cast<const uint4&>(stage.weight[(place ^ chunk * 16) + h * kCodeBytes]);
    });
  }

  // wgmma reads x in its order in memory, so a lane needs its own pair out of every 8 codes.
  __device__ __forceinline__ static void dequantize(uint32_t (&weight)[2][4], const Chunks& chunks,
                                                    Widening<kInput, kCodes> widen,
                                                    typename Window::Terms terms) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int first = i / 2 * kChunks, h = i % 2;
      const auto word = [&](int w) {
        const uint4 chunk = chunks[w / 4 * 2 + h];
        return Array<uint32_t, 4>{chunk.x, chunk.y, chunk.z, chunk.w}[w % 4];
      };
      const uint32_t bytes =
          widen.bytes_of_eight(word(first), word(first + kChunks - 1), threadIdx.x % 4);
      weight[i / 4][i % 4] = terms.apply(widen, bytes, h);
    }
  }

  __device__ __forceinline__ static void issue(Sums& sums, const uint32_t (&weight)[4],
                                               uint64_t x) {
    using Element = hopper::CuteElement<kInput>;
    using Atom = decltype(cute::SM90::GMMA::rs_op_selector<
                          Element, Element, float,
                          cute::tuple<cute::Int<64>, cute::Int<kRows>, cute::Int<16>>>());
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      Atom::fma(weight[0], weight[1], weight[2], weight[3], x, sums[kIndex / 4][kIndex % 4]...);
    }(std::make_integer_sequence<int, kRows / 2>{});
  }

  Stage* const ring_;
  Barriers& barriers_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace jaxkern::weight_only

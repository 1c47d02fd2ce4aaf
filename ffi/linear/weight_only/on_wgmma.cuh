// The weight-only matmul on Hopper's wgmma, for more rows than mma.sync keeps up with.
//
// A block by itself is persistent, and stores from its registers while its next tile arrives. The
// two blocks of a cluster split the depth of one tile, and each finishes half of its rows.
#pragma once

#include <cooperative_groups.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "linear/bands.cuh"
#include "linear/output_stage.cuh"
#include "linear/prefetch.cuh"
#include "linear/weight_only/wgmma_loop.cuh"

namespace jaxkern::weight_only {

template <class Loop>
struct WgmmaKernel {
  static constexpr int kRows = Loop::kRows, kColumns = Loop::kColumns;
  static constexpr int kConsumers = Loop::kConsumers;
  // The tallest tile needs more registers than its share, which only a whole warpgroup can give up.
  static constexpr bool kTakesRegisters = kRows > 128;
  static constexpr int kThreads = kConsumers + (kTakesRegisters ? hopper::kWarpgroup : 32);

  struct Params {
    LoopOperands operands;
    Product product;
    Scales groups;
    LinearOutput output;
    Bands<kRows, kColumns> tiles;
    int steps;     // For each block of a cluster.
    int span_log;  // Of the longest stretch up to a stage's depth that never crosses groups.
  };

  struct Shared {
    union {
      typename Loop::Stage ring[Loop::kStages];
      float4 given[kRows / 16][kConsumers];  // The sums that the other block finishes.
    };
    typename Loop::Barriers barriers;
  };
  static_assert(sizeof(Shared) <= hopper::kSharedBytes / Loop::kBlocks);

  // This block's tiles that have a real row.
  class Walk {
   public:
    TilePlace tile;

    __device__ explicit Walk(const Params& params) : params_(params) {}

    __device__ __forceinline__ bool next() {
      while (number_ < params_.tiles.count()) {
        tile = params_.tiles.at(params_.product, number_);
        number_ += __clusterGridDimInClusters().x;
        if (params_.product.real.any_in(tile.top, tile.end)) return true;
      }
      return false;
    }

    // The copy engine is slow to fill rows beyond a matrix, so the last tile starts higher up.
    __device__ int loaded_top() const { return tile.end - params_.operands.box_rows; }

   private:
    const Params& params_;
    unsigned number_ = __clusterIdx().x;
  };

  __device__ __forceinline__ static void consume(const Params& params, Shared& shared, Loop& loop,
                                                 Walk walk, int first_step, int steps) {
    typename Loop::Window window(params.product, params.groups, params.span_log);
    window.start(walk.tile.left + Loop::column(), first_step * Loop::kDepth);
    const float out_scale = params.output.out.scales.of(0);
#pragma unroll 1
    for (bool more = true; more;) {
      const TilePlace tile = walk.tile;
      const int loaded = walk.loaded_top();
      const auto terms = Array<ProductTerms, 2>::of(
          [&](int h) { return ProductTerms(params.product, tile.left + Loop::column() + h); });
      typename Loop::Sums sums = {};
      loop.multiply(sums, window, steps);
      if (__clusterSizeInBlocks() > 1) {
        float half[kRows / 16][4];
        exchange(shared, sums, half);
        write(params, half, terms, out_scale, tile,
              loaded + __clusterRelativeBlockRank() * kRows / 2);
        return leave_together();
      }
      more = walk.next();
      if (more) window.start(walk.tile.left + Loop::column(), 0);
      write(params, sums, terms, out_scale, tile, loaded);
    }
  }

  // Sets `half` to both blocks' sums for this one's half of the rows.
  __device__ __forceinline__ static void exchange(Shared& shared, const typename Loop::Sums& sums,
                                                  float (&half)[kRows / 16][4]) {
    const auto cluster = cooperative_groups::this_cluster();
    const unsigned rank = cluster.block_rank();
    cutlass::arch::NamedBarrier::sync(kConsumers, 0);  // The sums take the place of the ring.
#pragma unroll
    for (int n = 0; n < kRows / 16; ++n) {
      const auto of_block = [&](unsigned block, int i) {
        return block ? sums[kRows / 16 + n][i] : sums[n][i];
      };
      const auto given = Array<float, 4>::of([&](int i) { return of_block(rank ^ 1, i); });
      shared.given[n][threadIdx.x] = {given[0], given[1], given[2], given[3]};
#pragma unroll
      for (int i = 0; i < 4; ++i) half[n][i] = of_block(rank, i);
    }
    cluster.sync();
    const Shared& other = *cluster.map_shared_rank(&shared, rank ^ 1);
#pragma unroll
    for (int n = 0; n < kRows / 16; ++n) {
      const float4 four = other.given[n][threadIdx.x];
      half[n][0] += four.x, half[n][1] += four.y, half[n][2] += four.z, half[n][3] += four.w;
    }
  }

  // The sums start at the row `top`. Those above the tile's own are the same as in the tile there.
  template <int kEights>
  __device__ __forceinline__ static void write(const Params& params,
                                               const float (&sums)[kEights][4],
                                               const Array<ProductTerms, 2>& terms, float out_scale,
                                               TilePlace tile, int top) {
    using Values = Patch<2 * kEights, 2>;
    Values values;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Affine term = terms[h].decode(params.product);
#pragma unroll
      for (int r = 0; r < Values::kRows; ++r) {
        values.at[r][h] = sums[r / 2][2 * h + r % 2] * term.scale + term.bias;
      }
    }
    activate_and_store(values, params.output, reciprocal(out_scale), [&](auto tag, auto round) {
      const Neighbours<decltype(tag)::value, 2> out(
          params.output, tile.end, top + threadIdx.x % 4 * 2, tile.left + Loop::column());
#pragma unroll
      for (int r = 0; r < Values::kRows; ++r) {
        out.store(r / 2 * 8 + r % 2,
                  [&](int) { return round(values.at[r][0], values.at[r][1], r); });
      }
    });
  }

  // The other block may still read this one's sums.
  __device__ static void leave_together() { cute::cluster_arrive_relaxed(), cute::cluster_wait(); }
};

template <class Loop>
__global__ void __launch_bounds__(WgmmaKernel<Loop>::kThreads, Loop::kBlocks)
    wgmma_kernel(const __grid_constant__ typename WgmmaKernel<Loop>::Params params,
                 Overlap overlap) {
  using Kernel = WgmmaKernel<Loop>;
  extern __shared__ __align__(1024) uint8_t wgmma_memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(wgmma_memory);
  const int first_step = __clusterRelativeBlockRank() * params.steps;
  const int steps = min(params.steps, ceil_div(params.product.depth, Loop::kDepth) - first_step);
  const int warp = hopper::uniform(threadIdx.x / 32), loader = Loop::kConsumers / 32;

  shared.barriers.init();
  if (threadIdx.x == Loop::kConsumers) {
    cute::prefetch_tma_descriptor(&params.operands.x);
    cute::prefetch_tma_descriptor(&params.operands.weight);
  }
  if (overlap.active && warp < loader) {
    prefetch_parameters<Loop::kConsumers>(params.product, params.groups);
  }
  __syncthreads();
  overlap.wait_and_admit_next();
  typename Kernel::Walk walk(params);
  if (!walk.next()) return;

  Loop loop(shared.ring, shared.barriers);
  if (warp >= loader) {
    if (Kernel::kTakesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == loader && cute::elect_one_sync()) {
      do {
        loop.load(params.operands, walk.loaded_top(), walk.tile.left, first_step, steps);
      } while (walk.next());
    }
    __syncwarp();
    if (__clusterSizeInBlocks() > 1)
      cooperative_groups::this_cluster().sync(), Kernel::leave_together();
  } else {
    if (Kernel::kTakesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    Kernel::consume(params, shared, loop, walk, first_step, steps);
  }
}

template <class Loop>
cudaError_t launch_on_wgmma(const Product& product, const Scales& groups,
                            const LinearOutput& output, unsigned cluster, Stream stream) {
  using Kernel = WgmmaKernel<Loop>;
  typename Kernel::Params params{
      .product = product,
      .groups = groups,
      .output = output,
      .tiles = Bands<Loop::kRows, Loop::kColumns>(product),
      .steps = ceil_div<int>(ceil_div(product.depth, Loop::kDepth), cluster),
      .span_log = std::countr_zero<unsigned>(groups.group.value() | Loop::kDepth)};
  int multiprocessors = 0;
  if (const cudaError_t status = first_error({
          Loop::describe(params.operands, product),
          ask_card(multiprocessors, cudaDevAttrMultiProcessorCount),
      })) {
    return status;
  }
  const int64_t tiles = params.tiles.count();
  if (tiles > kMaxExtent || cluster > 2) return cudaErrorInvalidConfiguration;
  const int64_t blocks =
      cluster > 1 ? tiles * cluster : std::min<int>(tiles, multiprocessors * Loop::kBlocks);
  return launch_on_line(wgmma_kernel<Loop>, blocks,
                        {.block = Kernel::kThreads,
                         .shared_bytes = sizeof(typename Kernel::Shared),
                         .cluster = cluster},
                        stream, params);
}

template <DType kInput, DType kCodes>
cudaError_t on_wgmma(const Product& product, const Scales& groups, const LinearOutput& output,
                     const Tiling& tiling, Stream stream) {
  cudaError_t status = cudaErrorInvalidConfiguration;
  const auto offer = [&]<int kRows, int kColumns>() {
    if (tiling.rows != kRows || tiling.columns != kColumns) return;
    status = launch_on_wgmma<WgmmaLoop<kInput, kCodes, kRows, kColumns>>(product, groups, output,
                                                                         tiling.cluster, stream);
  };
  offer.template operator()<32, 64>();
  offer.template operator()<64, 64>();
  offer.template operator()<128, 64>();
  offer.template operator()<128, 128>();
  offer.template operator()<256, 128>();
  return status;
}

}  // namespace jaxkern::weight_only

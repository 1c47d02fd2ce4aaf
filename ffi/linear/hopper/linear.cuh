// The persistent Hopper kernel of `linear`.
//
// Warpgroup 0 loads. Warpgroups 1 and 2 take alternate tiles, and turns at the tensor cores, so
// that one's output stage runs under the other's main loop.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "linear/hopper/main_loop.cuh"
#include "linear/hopper/schedule.cuh"
#include "linear/hopper/strip_writer.cuh"

namespace jaxkern {
namespace hopper {

inline constexpr int kThreads = 3 * kWarpgroup;

template <class Loop>
struct Params {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap out;
  LinearArgs args;
  Schedule<Loop::kRows, Loop::kColumns> schedule;
  int cluster;
};

template <class Loop>
struct Shared {
  typename Loop::Ring ring;
  StripWriter::Staging staging[2 * kWarpgroup / 32];
  ColumnTerms terms[2][Loop::kColumns];
  typename Loop::Barriers barriers;
};

// A thread's share of a tile's scales and bias. They are requested before the main loop and first
// used after it, so their latency is hidden.
template <class Loop>
struct TileTerms {
  static constexpr int kShare = ceil_div(Loop::kColumns, kWarpgroup);
  float row_scales[Loop::kSlabs][2];
  float column_scales[kShare];
  uint32_t bias_bits[kShare];

  // `row` is the first of this warp.
  __device__ __forceinline__ TileTerms(const LinearArgs& args, int row, int column) {
#pragma unroll
    for (int i = 0; i < 2 * Loop::kSlabs; ++i) {
      const int mine = row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4;
      row_scales[i / 2][i % 2] = args.x.scales.of(min(mine, args.rows - 1));
    }
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int mine =
          min(column + i * kWarpgroup + int(threadIdx.x % kWarpgroup), args.columns - 1);
      column_scales[i] = args.weight.scales.of(mine);
      bias_bits[i] = args.bias.data ? load_float_bits(args.bias.data, args.bias.dtype, mine) : 0;
    }
  }

  __device__ __forceinline__ void publish(ColumnTerms* terms, DType bias_dtype) const {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int mine = i * kWarpgroup + threadIdx.x % kWarpgroup;
      if (mine < Loop::kColumns) {
        terms[mine] = {column_scales[i], decode_float(bias_dtype, bias_bits[i])};
      }
    }
  }
};

// All strips pass through the same code in the same registers, and only fetching the next one
// differs. Unrolled, with every activation and dtype for each strip, the kernel is three times
// as large.
template <class Loop>
__device__ __forceinline__ void write_tile(const typename Loop::Slab (&sums)[Loop::kSlabs],
                                           const float (&row_scales)[Loop::kSlabs][2],
                                           const ColumnTerms* terms, Activation activation,
                                           StripWriter& writer, int row, int column) {
  constexpr int kAcross = Loop::kColumns / kStripColumns, kStrips = Loop::kSlabs * kAcross;
  Strip strip;
  // The index is a constant, because the sums must stay in registers.
  const auto fetch = [&]<int kIndex>(std::integral_constant<int, kIndex>) {
    constexpr int kSlab = kIndex / kAcross;
    float scales[2] = {row_scales[kSlab][0], row_scales[kSlab][1]};
    // Keeps the products in the loop, where they double as the move into `strip`.
    for (float& scale : scales) cute::warpgroup_fence_operand(scale);
    scale_rows(strip, sums[kSlab] + kIndex % kAcross * kStripColumns / 2, scales);
  };
  fetch(std::integral_constant<int, 0>{});
#pragma unroll 1
  for (unsigned i = 0; i < kStrips; ++i) {
    const int first = i % kAcross * kStripColumns;
    finish_strip(strip, terms + first, activation);
    writer.write(strip, row + i / kAcross * 64, column + first);
    [&]<int... kDone>(std::integer_sequence<int, kDone...>) {
      (void)((i == kDone && (fetch(std::integral_constant<int, kDone + 1>{}), true)) || ...);
    }(std::make_integer_sequence<int, kStrips - 1>{});
  }
}

template <class Loop>
__device__ __forceinline__ void consume(const Params<Loop>& params, Shared<Loop>& shared,
                                        Loop& loop, int warp) {
  using Barrier = cutlass::arch::NamedBarrier;
  constexpr uint32_t kTurn = 0, kTerms = 2;  // Named barriers, one of each for each consumer.
  const LinearArgs& args = params.args;
  const int consumer = warp / 4;
  StripWriter writer(shared.staging[warp], params.out, args.out);
  const auto pass_turn = [&] { Barrier::arrive(2 * kWarpgroup, kTurn + (consumer ^ 1)); };
  if (consumer == 1) pass_turn();

  int owner = 1;
  params.schedule.for_each_tile(args, [&](int row, int column) {
    owner ^= 1;
    if (owner != consumer) return loop.skip();

    row += warp % 4 * 16;
    const TileTerms<Loop> terms(args, row, column);
    typename Loop::Slab sums[Loop::kSlabs] = {};
    // Past this barrier, all four warps have also finished with the previous tile's terms.
    Barrier::sync(2 * kWarpgroup, kTurn + consumer);
    loop.multiply(sums, [&] {
      pass_turn();
      terms.publish(shared.terms[consumer], args.bias.dtype);
      Barrier::sync(kWarpgroup, kTerms + consumer);
    });

    write_tile<Loop>(sums, terms.row_scales, shared.terms[consumer], args.activation, writer, row,
                     column);
  });
  // Takes the turn that was passed last, so that no barrier is left half arrived.
  if (owner != consumer) Barrier::sync(2 * kWarpgroup, kTurn + consumer);
  writer.drain();
}

template <class Loop>
__global__ void __launch_bounds__(kThreads, 1)
    linear_kernel(const __grid_constant__ Params<Loop> params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Loop>*>(memory);
  // The shuffle tells the compiler that this is the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    shared.barriers.init(params.cluster);
  } else if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&params.x);
    cute::prefetch_tma_descriptor(&params.weight);
    cute::prefetch_tma_descriptor(&params.out);
  }
  __syncwarp();
  cute::cluster_sync();

  Loop loop(shared.ring, shared.barriers, params.args.depth, params.cluster);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == 0) {
      params.schedule.for_each_tile(params.args, [&](int row, int column) {
        loop.load(params.x, params.weight, row, column);
      });
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    consume(params, shared, loop, warp - 4);
  }
  // A block must not leave while another can still arrive at its barriers.
  __syncwarp();
  if (params.cluster > 1) cute::cluster_sync();
}

template <class Loop>
cudaError_t launch(const LinearArgs& args, int cluster, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<Loop>);
  static_assert(kBytes <= 227 * 1024);
  const auto kernel = linear_kernel<Loop>;
  const int64_t depth_bytes = int64_t{args.depth} * byte_width(args.x.dtype);
  Params<Loop> params{.args = args, .cluster = cluster};
  int device = 0, multiprocessors = 0;
  for (const cudaError_t status : {
           cudaGetDevice(&device),
           cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device),
           cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
           describe(params.x, args.x.data, args.rows, depth_bytes, Loop::kRows, kStageDepthBytes),
           describe(params.weight, args.weight.data, args.columns, depth_bytes,
                    Loop::kColumns / cluster, kStageDepthBytes),
           describe_result(params.out, args.out, args.rows, args.columns),
       }) {
    if (status != cudaSuccess) return status;
  }

  params.schedule = {args, cluster, multiprocessors};
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = params.schedule.clusters() * cluster,
                                  .blockDim = kThreads,
                                  .dynamicSmemBytes = kBytes,
                                  .stream = stream,
                                  .attrs = &attribute,
                                  .numAttrs = 1};
  return cudaLaunchKernelEx(&config, kernel, params);
}

template <DType kInput, bool kPromote>
cudaError_t launch_tiling(const LinearArgs& args, const Tiling& tiling, cudaStream_t stream) {
  const auto is = [&](int rows, int columns) {
    return tiling.rows == rows && tiling.columns == columns;
  };
  // Promotion needs spare registers, which the widest tile does not leave.
  if constexpr (!kPromote) {
    if (is(128, 192)) {
      return launch<MainLoop<kInput, 128, 192, 4, false>>(args, tiling.cluster, stream);
    }
  }
  if (is(128, 128)) {
    return launch<MainLoop<kInput, 128, 128, 6, kPromote>>(args, tiling.cluster, stream);
  }
  if (is(64, 64)) {
    return launch<MainLoop<kInput, 64, 64, 12, kPromote>>(args, tiling.cluster, stream);
  }
  return cudaErrorInvalidConfiguration;
}

}  // namespace hopper

template <DType kInput>
cudaError_t linear(const LinearArgs& args, const Tiling& tiling, cudaStream_t stream) {
  if (args.rows == 0 || args.columns == 0) return cudaSuccess;
  if constexpr (kInput == DType::kF8) {
    if (!args.fast_accumulation) return hopper::launch_tiling<kInput, true>(args, tiling, stream);
  }
  return hopper::launch_tiling<kInput, false>(args, tiling, stream);
}

}  // namespace jaxkern

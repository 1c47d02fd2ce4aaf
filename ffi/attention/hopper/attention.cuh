// Attention on 16-bit floats with wgmma, as a persistent kernel with a block on each
// multiprocessor. The tiles of its next runs are on their way while it works on one.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/hopper/clerks.cuh"
#include "attention/hopper/consumer.cuh"
#include "attention/hopper/loader.cuh"
#include "attention/hopper/planner.cuh"
#include "common/overlap.cuh"

namespace jaxkern::hopper {

template <class Shape>
__global__ void __launch_bounds__((1 + Shape::kGroups) * kWarpgroup, 1)
    attention_kernel(const __grid_constant__ AttentionParams params, Overlap overlap) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const Pipeline<Shape> pipe(params, memory);
  const int warp = uniform(threadIdx.x / 32);
  const auto start_together = [] {
    __syncwarp();
    cutlass::arch::NamedBarrier::sync((1 + Shape::kGroups) * kWarpgroup, Shape::kGroups);
  };
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Shape::kNarrow ? 32 : 40>();
    overlap.wait();
    if (warp == 0) return plan_runs(pipe, start_together);
    start_together();
    if (warp > 1) return attend_to_keys(pipe, warp - 2);
    load_runs(pipe);
    overlap.admit_next();
  } else {
    if (warp < 12 && cute::elect_one_sync()) {
      if (warp < 11)
        cute::prefetch_tma_descriptor(warp == 10 ? &params.out : &params.query.whole + (warp - 4));
      pipe.init(warp - 4);
    }
    if constexpr (Shape::kNarrow) {
      if (warp >= Shape::kWarps) pipe.shared.ones.fill();
    }
    cutlass::arch::fence_barrier_init();
    overlap.wait();
    start_together();
    cutlass::arch::warpgroup_reg_alloc<Shape::kNarrow ? 112 : 232>();
    Consumer<Shape>(pipe, warp - 4).work();
  }
}

// Sizes the runs and the rings. Returns the block's bytes of shared memory.
template <class Shape>
int plan(AttentionParams& params, int multiprocessors) {
  const AttentionArgs& args = params.args;
  constexpr int kFixed = sizeof(AttentionShared<Shape>), kPairs = kSlab * Shape::kKeys;
  static_assert(kFixed + Shape::kPairwise * kPairs * (sizeof(float) + sizeof(bool)) <=
                kSharedBytes);
  const auto bytes = [](const ScoreArray& array) {
    return array.query_stride ? kPairs * byte_width(array.dtype) : 0;
  };
  params.mask_offset = bytes(args.bias);
  params.pair_bytes = params.mask_offset + bytes(args.mask);
  const auto total = [&](int bits) { return kFixed + (params.slabs * params.pair_bytes << bits); };

  // Shorter runs load K and V more often, but use more of the card. Causal ones differ in length,
  // so with tiles of 64 keys it pays to give each block two.
  const int room = multiprocessors * (Shape::kKeys == 64 && args.is_causal() ? 2 : 1);
  for (params.slabs = Shape::kGroups; params.slabs > 1; params.slabs /= 2) {
    const int half = params.slabs / 2 * kSlab;
    const bool fills = args.queries > half && Runs(args, half).count() > room;
    if (fills && total(0) <= kSharedBytes) break;
  }
  params.runs = {args, params.slabs * kSlab};
  while (2 << params.pair_bits <= Shape::kValueSlots &&
         total(params.pair_bits + 1) <= kSharedBytes) {
    ++params.pair_bits;
  }
  return total(params.pair_bits);
}

template <class Shape>
cudaError_t describe_operands(AttentionParams& params) {
  const AttentionArgs& args = params.args;
  const int batches = args.packing.starts ? (args.batch - 1) * args.queries + 1 : args.batch;
  const auto tokens = [&](TokenMaps& maps, const void* data, const Strides& strides, int count,
                          int heads, int tile_rows) {
    const auto in_boxes = [&](CUtensorMap& map, int rows) {
      return describe(map, data,
                      {{2 * args.head_dim, Shape::KeyTile::kRowBytes},
                       {count, rows, strides.token},
                       {heads, 1, strides.head},
                       {batches, 1, strides.batch}});
    };
    return first_error({in_boxes(maps.whole, tile_rows), in_boxes(maps.strip, maps.kStripRows)});
  };
  const auto pairs = [&](CUtensorMap& map, const ScoreArray& array) {
    if (!array.query_stride) return cudaSuccess;
    const int width = byte_width(array.dtype);
    const int heads = array.head_stride ? args.heads : 1;
    const int64_t row_bytes = array.query_stride * width, head_bytes = row_bytes * args.queries;
    return describe(map, array.data,
                    {{row_bytes, std::min(Shape::kKeys * width, kSwizzleBytes)},
                     {args.queries, kSlab, row_bytes},
                     {heads, 1, head_bytes},
                     {array.batch_stride ? args.batch : 1, 1, head_bytes * heads}});
  };
  return first_error({
      tokens(params.query, args.query, args.query_strides, args.queries, args.heads, kSlab),
      tokens(params.key, args.key, args.key_strides, args.keys, args.key_heads, Shape::kKeys),
      tokens(params.value, args.value, args.key_strides, args.keys, args.key_heads, Shape::kKeys),
      pairs(params.bias, args.bias),
      pairs(params.mask, args.mask),
      args.packing.starts ? Shape::Writer::describe_ragged(params.out, args, args.queries)
                          : Shape::Writer::describe(params.out, args, args.batch * args.key_parts,
                                                    args.queries, args.out_rows),
  });
}

template <class Shape>
cudaError_t launch_attention(const AttentionArgs& args, int32_t* counter, Stream stream) {
  const auto kernel = attention_kernel<Shape>;
  AttentionParams params{.args = args, .has_key_terms = args.has_key_terms()};
  int room = 0;
  if (const cudaError_t status = first_error({
          describe_operands<Shape>(params),
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
          ask_card(room, cudaDevAttrMultiProcessorCount),
      })) {
    return status;
  }
  const int bytes = plan<Shape>(params, room), blocks = std::min(params.runs.count(), room);
  // Asking for each run takes longer than a short one does.
  if (params.runs.count() > blocks && args.keys > 2 * kSlab) {
    params.counter = counter;
    if (const cudaError_t status = cudaMemsetAsync(counter, 0, sizeof(*counter), stream))
      return status;
  }
  return launch_kernel(kernel, {dim3(blocks), (1 + Shape::kGroups) * kWarpgroup, bytes}, stream,
                       params);
}

template <DType T, int kDim>
cudaError_t attention_of_width(const AttentionArgs& args, int32_t* counter, Stream stream) {
  if constexpr (kDim <= 64) {
    if (args.bias.query_stride && args.bias.dtype == T && !args.mask.data && !args.segments) {
      return launch_attention<Shape<T, kDim, Terms::kBias>>(args, counter, stream);
    }
  }
  if (args.is_pairwise())
    return launch_attention<Shape<T, kDim, Terms::kAny>>(args, counter, stream);
  const bool positive = !args.traced_scale && args.scale > 1e-20f;
  if (args.has_key_terms() || !positive) {
    return launch_attention<Shape<T, kDim, Terms::kOfKeys>>(args, counter, stream);
  }
  return launch_attention<Shape<T, kDim, Terms::kNone>>(args, counter, stream);
}

template <DType T>
cudaError_t attention(const AttentionArgs& args, int32_t* counter, Stream stream) {
  if (args.head_dim <= 32) return attention_of_width<T, 32>(args, counter, stream);
  if (args.head_dim <= 64) return attention_of_width<T, 64>(args, counter, stream);
  if (args.head_dim <= 96) return attention_of_width<T, 96>(args, counter, stream);
  if (args.head_dim <= 128) return attention_of_width<T, 128>(args, counter, stream);
  if (args.head_dim <= 192) return attention_of_width<T, 192>(args, counter, stream);
  return attention_of_width<T, 256>(args, counter, stream);
}

}  // namespace jaxkern::hopper

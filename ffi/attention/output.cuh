// The end of the kernels whose blocks take one run each.
#pragma once

#include "attention/products.cuh"
#include "attention/softmax.cuh"

namespace jaxkern {

// Normalizes 16 rows and writes them. `staging` is the warp's own, and regroups them into vectors.
template <class Math, int kDim>
__device__ __forceinline__ void write_rows(const AttentionArgs& args, const Run& run, int first,
                                           const OnlineSoftmax& softmax,
                                           const float (&out)[kDim / 8][4], float factor,
                                           float (*staging)[kDim + 8]) {
  const int lane = threadIdx.x % 32;
  const int64_t first_row = args.out_rows.at(run.out_batch, first, run.head);
  __syncwarp();
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = lane / 4 + 8 * h;
    const float total = softmax.total(h);
    const bool attends = first + row < run.queries.end && total != 0.f;
    const float inverse = __fdividef(1.f, total);
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      staging[row][out_channel<Math>(i / 2, i % 2)] =
          attends ? out[i / 2][2 * h + i % 2] * inverse : 0.f;
    }
    if (lane % 4 == 0 && first + row < run.written_end(args)) {
      write_total(args, first_row + row * args.out_rows.token, softmax.origin(h),
                  attends ? total : 0.f);
    }
  }
  __syncwarp();

  // A lane stores 16 bytes of floats or 8 of codes, so that a warp fills whole sectors.
  FloatsAndBytes::with(args.out.dtype, [&](auto tag) {
    constexpr int kEach = tag.value == DType::kF32 ? 4 : kVector, kPieces = kDim / kEach;
#pragma unroll
    for (int i = 0; i < kPieces / 2; ++i) {
      const int row = (32 * i + lane) / kPieces, column = (32 * i + lane) % kPieces * kEach;
      if (first + row >= run.written_end(args) || column >= args.head_dim) continue;
      const float* source = staging[row] + column;
      const int64_t index = (first_row + row * args.out_rows.token) * args.head_dim + column;
      if constexpr (tag.value == DType::kF32) {
        static_cast<float4*>(args.out.data)[index >> 2] = *reinterpret_cast<const float4*>(source);
      } else {
        const auto values = Vector::of([&](int e) { return source[e]; });
        store<tag.value>(vector_at<tag.value>(args.out.data, index >> 3),
                         encode<tag.value>(is_code(tag.value) ? values * factor : values));
      }
    }
  });
}

}  // namespace jaxkern

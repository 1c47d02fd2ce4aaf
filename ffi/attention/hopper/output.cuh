// Normalizes a warp's 16 rows of one head, and hands them to the copy engine.
#pragma once

#include "attention/attention.h"
#include "common/hopper/staging.cuh"

namespace jaxkern::hopper {

template <int kDim, int kStagingBytes>
class HeadWriter {
  using Values = Fragment<1, kDim>;
  using Boxes = Staging<Values, kStagingBytes>;

 public:
  using Memory = typename Boxes::Memory;

  // The result as [matrices, heads, rows, head_dim]. Matrices are `strides.batch` rows apart.
  static cudaError_t describe(CUtensorMap& map, const AttentionArgs& args, int matrices, int rows,
                              const Strides& strides, int64_t first_row = 0) {
    const int bytes = args.head_dim * byte_width(args.out.dtype);
    return hopper::describe(map, static_cast<char*>(args.out.data) + first_row * bytes,
                            {{bytes, box_row_bytes(args.out.dtype)},
                             {rows, kBoxRows, strides.token * bytes},
                             {args.heads, 1, strides.head * bytes},
                             {matrices, 1, strides.batch * bytes}});
  }

  // For stretches that start at any token and have any height up to `rows`. The copy engine clips
  // only at the end of an axis, so this has a matrix that ends at each token.
  static cudaError_t describe_ragged(CUtensorMap& map, const AttentionArgs& args, int rows) {
    return describe(map, args, args.batch * args.queries + 1, rows, {args.heads, args.heads, 1},
                    -int64_t{rows} * args.heads);
  }

  struct Place {
    int row;
    int matrix;
  };

  // Where such a map has a row of the stretch from `top`. It never lies before the array.
  __device__ static Place ragged(int row, int top, int height, int rows) {
    return {rows - height + row, top + height};
  }

  __device__ HeadWriter(const Sink& sink, Memory& memory)
      : sink_(sink), boxes_(memory), factor_(static_factor(sink)) {}

  // A row whose total is 0 gets zeros, whatever its sums.
  __device__ __forceinline__ void write(const float (*sums)[4], const Array<float, 2>& totals,
                                        const CUtensorMap& map, Place place, int head) {
    Values values;
    memcpy(values.at, sums, sizeof(values.at));
    if (__any_sync(~0u, totals[0] == 0.f || totals[1] == 0.f)) {
      values.each([&](float& value, int r) { value = opaque(totals[r] == 0.f ? 0.f : value); });
    }
    const auto inverses = Array<float, 2>::of(
        [&](int r) { return totals[r] == 0.f ? 0.f : factor_ * reciprocal<true>(totals[r]); });
    values.each([&](float& value, int r) { value *= inverses[r]; });
    store_rounded(sink_.dtype, Array<float, 2>{1.f, 1.f}, [&](auto tag, auto round) {
      boxes_.template write<decltype(tag)::value>(values, map, place.row, 0, round, head,
                                                  place.matrix);
    });
  }

  __device__ void drain() const { boxes_.drain(); }

 private:
  const Sink& sink_;
  Boxes boxes_;
  const float factor_;
};

}  // namespace jaxkern::hopper

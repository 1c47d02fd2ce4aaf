// Which keys a query sees, apart from a bias or a mask that depends on the query.
//
// Lengths, windows and segments leave each query a span of keys. All that depends on the key alone
// is one term, which is added to the scores.
#pragma once

#include "attention/attention.h"
#include "common/elements.cuh"

namespace jaxkern {

struct Span {
  int first;
  int end;

  __device__ Span within(Span other) const {
    return {max(first, other.first), min(end, other.end)};
  }
};

// How many of `most` tokens are real.
__device__ __forceinline__ int real_count(const int32_t* lengths, int batch, int most) {
  return lengths ? min(max(lengths[batch], 0), most) : most;
}

// The first row of a packed sequence. Whatever its length, it then ends within its matrix.
__device__ __forceinline__ int packed_start(const AttentionArgs& args, int batch) {
  const Divisor& each = args.packing.sequences;
  const int latest = (each.value() - 1) * args.queries;
  return each.divide(batch) * each.value() * args.queries +
         min(max(args.packing.starts[batch], 0), latest);
}

// The keys among `keys` that lie in a query's window and segment. Neither end falls as the query
// rises.
__device__ __forceinline__ Span reach(const AttentionArgs& args, int batch, int query, Span keys) {
  const int last = min(query + args.window_right, args.keys);
  keys = keys.within({query - args.window_left, last + 1});
  if (!args.segments) return keys;
  const int32_t* bounds = args.segments + 2 * (int64_t{batch} * args.queries + query);
  return keys.within({min(bounds[0], args.keys), max(bounds[1], 0)});
}

__device__ __forceinline__ int64_t row_start(const ScoreArray& array, int batch, int head,
                                             int query = 0) {
  return batch * array.batch_stride + head * array.head_stride + query * array.query_stride;
}

__device__ __forceinline__ float key_term(const AttentionArgs& args, int batch, int head, int key) {
  const ScoreArray &bias = args.bias, &mask = args.mask;
  const auto index = [&](const ScoreArray& array) {
    return row_start(array, batch, head) + key * array.key_stride;
  };
  const bool visible =
      !mask.data || mask.query_stride || static_cast<const uint8_t*>(mask.data)[index(mask)];
  const uint32_t bits =
      !bias.data || bias.query_stride ? 0 : load_float_bits(bias.data, bias.dtype, index(bias));
  return visible ? decode_float(bias.dtype, bits) : -INFINITY;
}

// A weight of 0 does not stop NaN or infinity in V from reaching another segment. So kernels
// replace that row with zeros, and give its key this term, which spoils the queries that see it.
inline constexpr float kPoison = NAN;

template <DType T>
class FiniteCheck {
 public:
  __device__ __forceinline__ void add(uint32_t word) { carries_ |= (word & kExponents) + kOnes; }
  __device__ __forceinline__ void add(uint4 four) {
    add(four.x), add(four.y), add(four.z), add(four.w);
  }
  __device__ bool fails() const { return carries_ & (T == DType::kF32 ? 0x80000000 : 0x80008000); }

 private:
  // Only an exponent of all ones carries into the sign.
  static constexpr uint32_t kExponents = T == DType::kF32    ? 0x7F800000
                                         : T == DType::kBF16 ? 0x7F807F80
                                                             : 0x7C007C00;
  static constexpr uint32_t kOnes = kExponents & ~(kExponents << 1);
  uint32_t carries_ = 0;
};

// `chunk(c)` is 16 bytes of a row of V in shared memory. Clears the row if it is not `real` or not
// finite, and says whether it did.
template <DType T, int kChunks, class Chunk>
__device__ __forceinline__ bool clear_if_poison(Chunk chunk, bool real = true) {
  if (real) {
    FiniteCheck<T> check;
#pragma unroll 4
    for (int c = 0; c < kChunks; ++c) check.add(chunk(c));
    if (!check.fails()) return false;
  }
#pragma unroll 4
  for (int c = 0; c < kChunks; ++c) chunk(c) = {};
  return true;
}

}  // namespace jaxkern

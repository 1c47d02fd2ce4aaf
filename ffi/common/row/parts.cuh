// A reduction over more columns than a block holds takes several launches. In one, each team leaves
// a summary of its part in scratch memory. A small kernel joins them, and the next launch reads the
// result. jaxkern/ops/rows.py sizes the scratch.
#pragma once

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "common/row/team.cuh"

namespace jaxkern {

// What a launch is for. kOnly does everything, where there is only one part.
enum class Pass { kOnly, kMoments, kMeasure, kWrite };

// The length of about equal parts of `columns`. It is a multiple of `unit`, a power of two.
inline int part_length(int columns, int longest, int unit) {
  const int parts = ceil_div(columns, longest / unit * unit);
  return ceil_div(ceil_div(columns, parts), unit) * unit;
}

// Those that are reduced in parts leave room for a ragged end, and keep a warp's groups whole.
inline int reduced_part_length(int columns) { return part_length(columns, 4095, 32 * kVector); }

// Summaries, in the order of the teams. Their operator + joins two.
template <class Summary>
struct Parts {
  Summary* summaries = nullptr;
  Divisor count;  // How many make a whole.

  // Takes room for `teams` from the front of `scratch`, whose size may become negative.
  static Parts take(Scratch& scratch, int teams, int count) {
    const Parts parts{reinterpret_cast<Summary*>(scratch.data), count};
    const int64_t floats = int64_t{teams} * sizeof(Summary) / sizeof(float);
    scratch = {scratch.data + floats, scratch.floats - floats};
    return parts;
  }

  __device__ bool is_first() const { return first() == team_number(); }
  __device__ Summary& mine() const { return summaries[team_number()]; }
  __device__ Summary whole() const { return summaries[first()]; }

  // A row has `wholes`. Those of padded rows have no summaries.
  void join(int teams, const RealRows& real, Divisor wholes, cudaStream_t stream) const;

 private:
  __device__ int first() const { return count.divide(team_number()) * count.value(); }
};

inline constexpr int kJoinThreads = 256;

// A block joins the parts of one whole, into the place of the first.
template <class Summary>
__global__ void join_kernel(Summary* summaries, int count, RealRows real, Divisor wholes) {
  if (!real.has(wholes.divide(blockIdx.x))) return;
  using Reduce = cub::BlockReduce<Summary, kJoinThreads>;
  __shared__ typename Reduce::TempStorage storage;
  summaries += int64_t{count} * blockIdx.x;
  Summary joined = summaries[threadIdx.x < count ? threadIdx.x : 0];
#pragma unroll 4
  for (int i = threadIdx.x + kJoinThreads; i < count; i += kJoinThreads)
    joined = joined + summaries[i];
  joined = Reduce(storage).Reduce(joined, Add{}, count);
  if (threadIdx.x == 0) *summaries = joined;
}

template <class Summary>
void Parts<Summary>::join(int teams, const RealRows& real, Divisor wholes,
                          cudaStream_t stream) const {
  join_kernel<<<teams / count.value(), kJoinThreads, 0, stream>>>(summaries, count.value(), real,
                                                                  wholes);
}

}  // namespace jaxkern

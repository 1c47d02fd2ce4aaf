// The gradient of taking rows by index, as from an embedding table or a sequence.
#pragma once

#include "common/operands.h"

namespace jaxkern {

// A stretch of this many equal ids is summed ahead, so that no row of the result takes long.
inline constexpr int kShortStretch = 16, kLongStretch = 256;
inline constexpr int kMaxSummedWidth = 1 << 23;

struct SumRowsArgs {
  Source x;               // [matrices, count, width] of floats. The width is a multiple of 8.
  Sink out;               // [matrices, rows, width] of floats.
  const int32_t* ids;     // [matrices, count]
  const int32_t* offset;  // The id of row 0, optional.
  int matrices;
  int count;
  int rows;
  int width;

  // The rest is scratch memory.
  int32_t* order;   // [4, matrices * count]
  int32_t* bounds;  // [matrices * rows, 2]
  float* partials;  // [stretches(), width]
  Scratch storage;  // For the sort.

  __host__ __device__ int entries() const { return matrices * count; }
  int stretches() const { return entries() / kShortStretch + entries() / kLongStretch; }
};

// Each row of `out` is the float32 sum of the rows of `x` with its id, in an order that the ids
// fix.
cudaError_t sum_rows(const SumRowsArgs& args, cudaStream_t stream);

}  // namespace jaxkern

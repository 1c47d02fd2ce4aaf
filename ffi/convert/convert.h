// Copies rows from one format to another. This is quantize, dequantize and the embedding lookup.
#pragma once

#include "common/operands.h"

namespace jaxkern {

struct ConvertArgs {
  Source x;
  Sink out;
  int rows;
  int width;
  RealRows real;
  // With `ids`, row i of `out` is row `ids[i] - *offset` of `x`, or zeros if `x` has no such row.
  const int32_t* ids;
  const int32_t* offset;
  int64_t table_rows;
};

cudaError_t convert(const ConvertArgs& args, cudaStream_t stream);

}  // namespace jaxkern

// Copies rows from one format to another: quantize, dequantize, their round trip, and the lookup.
#pragma once

#include "common/operands.h"

namespace jaxkern {

struct ConvertArgs {
  Source x;
  Source premultiply;  // Optional.
  Sink out;
  DType codes;  // What values are rounded to on the way, or the dtype of `out`.
  int rows;
  int width;
  RealRows real;
  // With `ids`, row i of `out` is row `ids[i] - *offset` of `x`, or zeros if `x` has no such row.
  const int32_t* ids;
  const int32_t* offset;
  int table_rows;
  Scratch scratch;  // For a measured group that no block holds; see common/row/parts.cuh.
};

cudaError_t convert(const ConvertArgs& args, Stream stream);

// The same, where `out` holds 8-bit codes in measured groups of fewer than 8, and no factor.
cudaError_t quantize_small_groups(const ConvertArgs& args, cudaStream_t stream);

struct PackInt4Args {
  Source codes;  // int8, in the range of int4.
  void* packed;
  int width;
  RealRows real;
};

// Packs codes as XLA stores int4.
cudaError_t pack_int4(const PackInt4Args& args, cudaStream_t stream);

}  // namespace jaxkern

// out = activation(x @ weight^T + bias), on Hopper.
#pragma once

#include "common/operands.h"

namespace jaxkern {

enum class Activation : uint8_t { kNone, kGeluErf, kGeluTanh, kRelu, kSilu };

struct LinearArgs {
  // `x` is [rows, depth] and `weight` is [columns, depth], in the same 16-bit or 8-bit dtype.
  // They and `out` start on, and have rows of, a multiple of 16 bytes.
  Source x;
  Source weight;
  Source bias;  // Optional.
  Sink out;     // Its scale cannot be measured.
  int rows;
  int columns;
  int depth;
  RealRows real;
  Activation activation;
  bool fast_accumulation;
};

// How the work is cut up. It never changes the result beyond the order of rounding.
struct Tiling {
  int rows;
  int columns;
  int cluster;  // 1, or 2 blocks that take neighbouring rows and share each load of the weight.
};

// Returns cudaErrorInvalidConfiguration for a tiling that was not compiled.
template <DType kInput>
cudaError_t linear(const LinearArgs& args, const Tiling& tiling, cudaStream_t stream);

}  // namespace jaxkern

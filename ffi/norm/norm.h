// The residual add and LayerNorm or RMSNorm.
#pragma once

#include "common/operands.h"

namespace jaxkern {

// What follows `x + bias`, whether a kernel reads that or computes it.
struct NormStage {
  Source skip;  // Optional, as are beta, premultiply and residual.
  Source gamma;
  Source beta;
  Source premultiply;  // For `out` alone.
  Sink out;
  Sink residual;  // x + skip + bias, or with `post_norm` the norm's result.
  float epsilon;
  bool rms;
  bool post_norm;
};

// Measured groups must be a power of two from 8 to 256, in a width that is a multiple of 8.
struct NormArgs : NormStage {
  Source x;
  Source bias;  // Optional.
  int rows;
  int width;
  RealRows real;
  bool interleaved;  // Whether the matrices are [..., width / 32, real.period, 32].
  Scratch scratch;   // For a row that no block holds; see common/row/parts.cuh.
};

cudaError_t skip_layer_norm(const NormArgs& args, Stream stream);

}  // namespace jaxkern

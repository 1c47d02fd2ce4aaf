// The residual add and LayerNorm or RMSNorm.
#pragma once

#include "common/operands.h"

namespace jaxkern {

struct NormArgs {
  Source x;
  Source skip;  // Optional, as are bias, beta, premultiply and residual.
  Source bias;
  Source gamma;
  Source beta;
  Source premultiply;  // For `out` alone.
  // Measured groups must be a power of two from 8 to 256, in a width that is a multiple of 8.
  Sink out;
  Sink residual;  // x + skip + bias, or with `post_norm` the norm's result.
  int rows;
  int width;
  RealRows real;
  bool interleaved;  // Whether the matrices are [..., width / 32, real.period, 32].
  Scratch scratch;   // For a row that no block holds; see common/row/parts.cuh.
  float epsilon;
  bool rms;
  bool post_norm;
};

cudaError_t skip_layer_norm(const NormArgs& args, cudaStream_t stream);

}  // namespace jaxkern

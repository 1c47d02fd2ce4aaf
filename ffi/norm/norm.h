// The residual add and LayerNorm or RMSNorm.
#pragma once

#include "common/operands.h"

namespace jaxkern {

struct NormArgs {
  Source x;
  Source skip;  // Optional, as are bias, beta and residual.
  Source bias;
  Source gamma;
  Source beta;
  Sink out;
  Sink residual;  // x + skip + bias, or with `post_norm` the norm's result.
  int rows;
  int width;
  RealRows real;
  float epsilon;
  bool rms;
  bool post_norm;
};

cudaError_t skip_layer_norm(const NormArgs& args, cudaStream_t stream);

}  // namespace jaxkern

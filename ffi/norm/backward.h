// The gradients of the residual add and norm.
#pragma once

#include "common/row_gradient.h"

namespace jaxkern {

inline constexpr int kMaxBackwardWidth = 9216;

// `gradient` is that of x + skip + bias. A column's sums are those for gamma, beta and the bias.
struct NormBackwardArgs : RowGradient {
  Source skip;  // Optional, as are the next two.
  Source bias;
  Source total_cotangent;
  Source gamma;
  float epsilon;
  bool rms;
};

cudaError_t norm_backward(const NormBackwardArgs& args, cudaStream_t stream);

}  // namespace jaxkern

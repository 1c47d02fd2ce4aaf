// The gradients of attention, from its result and its logsumexp.
#pragma once

#include "attention/attention.h"

namespace jaxkern {

inline constexpr int kMaxBackwardHeadDim = 128;
inline constexpr int kTermRows = 64;  // A head's terms are padded to a multiple of this.

// For 16-bit floats, at least one query and one key, and no bias. With segments, all values must be
// finite. `out` and `logsumexp` are read. Padding gets zeros, unless it is packed.
struct AttentionBackwardArgs : AttentionArgs {
  const char* cotangent;  // Like `out`.
  char* query_gradient;   // Each has the strides of its input.
  char* key_gradient;
  char* value_gradient;
  float2* terms;  // Scratch memory: [batch, heads, padded_queries()].

  __host__ __device__ int padded_queries() const {
    return ceil_div(queries, kTermRows) * kTermRows;
  }
};

namespace backward {

template <DType T>
cudaError_t on_mma(const AttentionBackwardArgs& args, Stream stream);

template <DType T>
cudaError_t on_wgmma(const AttentionBackwardArgs& args, Stream stream);

}  // namespace backward
}  // namespace jaxkern

// Attention with an online softmax, which never writes the score matrix.
#pragma once

#include "common/operands.h"

namespace jaxkern {

inline constexpr int kMaxHeadBytes = 512;

// An array over [batch, head, query, key], with stride 0 where it broadcasts.
struct ScoreArray {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int key_stride = 0;
};

struct AttentionArgs {
  // [batch, length, heads, head_dim] in `dtype`, with `*_stride` bytes from token to token.
  const char* query;
  const char* key;
  const char* value;
  int64_t query_stride;
  int64_t key_stride;
  DType dtype;
  bool full_precision;  // False multiplies float32 in TF32.

  int batch;
  int queries;
  int keys;
  int heads;
  int key_heads;
  int head_dim;  // A multiple of 8.

  float scale;
  const float* traced_scale;     // A further factor, optional.
  ScoreArray bias;               // Optional, as are the mask and both lengths.
  ScoreArray mask;               // Bytes, zero where a key is hidden.
  const int32_t* query_lengths;  // [batch]
  const int32_t* key_lengths;
  // Query q sees keys q - window_left to q + window_right. Causal is window_right = 0.
  int window_left;
  int window_right;

  Sink out;          // Like `query`, but dense. Codes have one static scale.
  float* logsumexp;  // [batch, queries, heads], optional.
};

// These need at least one query.
cudaError_t attention_on_halves(const AttentionArgs& args, cudaStream_t stream);
cudaError_t attention_on_floats(const AttentionArgs& args, cudaStream_t stream);
cudaError_t attention_in_tf32_on_hopper(const AttentionArgs& args, cudaStream_t stream);

}  // namespace jaxkern

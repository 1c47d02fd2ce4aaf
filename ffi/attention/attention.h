// Attention with an online softmax, which never writes the score matrix.
#pragma once

#include "common/operands.h"
#include "tokens/tokens.h"

namespace jaxkern {

struct Product;

inline constexpr int kMaxHeadBytes = 512;
inline constexpr int kMaxKeyParts = 32;
// A tile of projected_attention has these rows, and these columns of each of Q, K and V.
inline constexpr int kProjectedRows = kPackedTileRows, kProjectedWidth = 64;

// An array over [batch, head, query, key], with stride 0 where it broadcasts.
struct ScoreArray {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int key_stride = 0;
};

struct Strides {
  int64_t batch;
  int64_t token;
  int64_t head;

  __device__ int64_t at(int b, int t, int h) const { return b * batch + t * token + h * head; }
};

// Where the sequences lie if they are packed; see jaxkern/ops/packing.py. Absent if `starts` is
// null. A stride along the batch is then that of a token, and a sequence's index is its first row.
struct Packing {
  const int32_t* starts = nullptr;
  Divisor sequences;                // In each matrix.
  const int32_t* tokens = nullptr;  // These two are for projected_attention.
  const int32_t* tiles = nullptr;
};

struct AttentionArgs {
  // [batch, length, heads, head_dim] in `dtype`. Their strides are in bytes.
  const char* query;
  const char* key;
  const char* value;
  Strides query_strides;
  Strides key_strides;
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
  ScoreArray bias;               // Optional, as are the mask, both lengths and the segments.
  ScoreArray mask;               // Bytes, zero where a key is hidden.
  const int32_t* query_lengths;  // [batch]
  const int32_t* key_lengths;
  const int32_t* segments;  // [batch, queries, 2]: where a token's segment starts and ends.
  Packing packing;          // It comes with both lengths, and leaves the rows of padding unwritten.
  // Query q sees keys q - window_left to q + window_right. Causal is window_right = 0.
  int window_left;
  int window_right;

  Sink out;          // Rows of head_dim. Codes have one static scale.
  Strides out_rows;  // Which row belongs to a query.
  float* logsumexp;  // For each row, optional.

  // With too few queries to fill the card, each of several blocks takes a part of the keys. Then
  // `out` has a batch for each part, and `totals` has each row's origin in base 2 and its sum.
  int key_parts = 1;
  float2* totals;

  int64_t rows() const { return int64_t{batch} * queries * heads; }
  bool has_key_terms() const {
    return segments || (bias.data && !bias.query_stride) || (mask.data && !mask.query_stride);
  }
  bool is_causal() const { return window_right < keys && window_left >= keys; }
  bool is_pairwise() const { return bias.query_stride || mask.query_stride; }
};

// These need at least one query.
cudaError_t attention_on_halves(const AttentionArgs& args, Stream stream);
cudaError_t attention_on_floats(const AttentionArgs& args, Stream stream);

// Writes the results of `whole` from those of `parts`.
cudaError_t join_key_parts(const AttentionArgs& parts, const AttentionArgs& whole, Stream stream);

namespace hopper {

cudaError_t attention_in_tf32(const AttentionArgs& args, Stream stream);

// For 16-bit floats and at least one key. The rows of `out`, and those of a bias or mask that
// depends on the query, are a multiple of 16 bytes. It overwrites `counter`.
template <DType T>
cudaError_t attention(const AttentionArgs& args, int32_t* counter, Stream stream);

// Attention on x @ weight^T + bias, which is [batch * queries, 3, heads, head_dim]. It takes up to
// 128 tokens, heads of 32 or 64 that fill a multiple of 64 columns, no bias or mask that depends on
// the query, and the key lengths for both. float8 accumulates fast. A cluster is as for `linear`.
template <DType kInput>
cudaError_t projected_attention(const Product& product, const AttentionArgs& args, int cluster,
                                Stream stream);

}  // namespace hopper
}  // namespace jaxkern

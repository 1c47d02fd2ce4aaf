// What turns a product of Q and K into a score: the scale, the bias and everything that hides keys.
//
// Scores are in base 2, and a hidden key's is -inf. A thread holds them as mma.sync leaves them:
// scores[n][2 * h + e] belongs to query lane / 4 + 8 * h and key 8 * n + 2 * (lane % 4) + e.
#pragma once

#include <cfloat>

#include "attention/attention.h"
#include "common/elements.cuh"

namespace jaxkern {

template <int N>
using Scores = float[N][4];

// Only a bias of -inf hides a key, so the most negative floats must stay finite in base 2.
__device__ __forceinline__ float to_base2(float bias) {
  const float scaled = bias * kLog2E;
  return scaled == -INFINITY && bias != -INFINITY ? -FLT_MAX : scaled;
}

// The scores of one head of one sequence.
class ScoreRule {
 public:
  __device__ ScoreRule(const AttentionArgs& args, int batch, int head)
      : queries(clamped(args.query_lengths, batch, args.queries)),
        keys(clamped(args.key_lengths, batch, args.keys)),
        args_(args),
        scale_(args.scale * kLog2E * (args.traced_scale ? *args.traced_scale : 1.f)),
        batch_(batch),
        head_(head) {}

  const int queries;  // How many are real.
  const int keys;

  // All that depends on the key alone, as one term to add.
  __device__ float key_term(int key) const {
    if (key >= keys) return -INFINITY;
    const ScoreArray &bias = args_.bias, &mask = args_.mask;
    if (mask.data && !mask.query_stride && !visible(row_start(mask, 0), key)) return -INFINITY;
    if (!bias.data || bias.query_stride) return 0.f;
    const int64_t index = row_start(bias, 0) + key * bias.key_stride;
    return to_base2(decode_float(bias.dtype, load_float_bits(bias.data, bias.dtype, index)));
  }

  // Whether a key before `end` may have a term other than 0.
  __device__ bool has_terms(int end) const {
    return end > keys || args_.bias.data || args_.mask.data;
  }

  // For 16 queries from `query` and a tile of keys from `key`, whose key terms are `terms` or 0.
  template <bool kPairwise, int N>
  __device__ __forceinline__ void apply(Scores<N>& scores, int query, int key,
                                        const float* terms) const {
    const auto scale_and_add = [&](auto term_of) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const float2 term = term_of(n);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          scores[n][i] = scores[n][i] * scale_ + (i % 2 ? term.y : term.x);
      }
    };
    if (terms) {
      scale_and_add(
          [&](int n) { return reinterpret_cast<const float2*>(terms)[4 * n + threadIdx.x % 4]; });
    } else {
      scale_and_add([](int) { return float2{}; });
    }
    if constexpr (kPairwise) apply_pairwise(scores, query, key);

    const int left = args_.window_left, right = args_.window_right;
    if (key + 8 * N - 1 - query > right || query + 15 - key > left) {
      for_each(scores, query, key, [&](float& score, int q, int k) {
        if (k - q > right || q - k > left) score = -INFINITY;
      });
    }
  }

 private:
  __device__ static int clamped(const int32_t* lengths, int batch, int most) {
    return lengths ? min(max(lengths[batch], 0), most) : most;
  }

  template <int N, class F>
  __device__ __forceinline__ static void for_each(Scores<N>& scores, int query, int key, F f) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
      f(scores[i / 4][i % 4], query + lane / 4 + i / 2 % 2 * 8,
        key + i / 4 * 8 + lane % 4 * 2 + i % 2);
    }
  }

  __device__ int64_t row_start(const ScoreArray& array, int query) const {
    return batch_ * array.batch_stride + head_ * array.head_stride + query * array.query_stride;
  }

  __device__ bool visible(int64_t row, int key) const {
    return (static_cast<const uint8_t*>(args_.mask.data) + row)[key * args_.mask.key_stride];
  }

  // Padding reads the entry of the last real query or key, and its score is never used.
  template <int N>
  __device__ __forceinline__ void apply_pairwise(Scores<N>& scores, int query, int key) const {
    const ScoreArray &bias = args_.bias, &mask = args_.mask;
    if (bias.query_stride) {
      Floats::with(bias.dtype, [&](auto tag) {
        for_each(scores, query, key, [&](float& score, int q, int k) {
          const char* row = static_cast<const char*>(bias.data) +
                            row_start(bias, min(q, queries - 1)) * byte_width(tag.value);
          const int index = min(k, keys - 1) * bias.key_stride;
          score += to_base2(decode<tag.value>(load_float_bits(row, tag.value, index)));
        });
      });
    }
    if (mask.query_stride) {
      for_each(scores, query, key, [&](float& score, int q, int k) {
        if (!visible(row_start(mask, min(q, queries - 1)), min(k, keys - 1))) score = -INFINITY;
      });
    }
  }

  const AttentionArgs& args_;
  const float scale_;
  const int batch_;
  const int head_;
};

}  // namespace jaxkern

// Scores in base 2, for the kernels whose blocks take one run each and read the bias themselves.
#pragma once

#include "attention/scores.cuh"

namespace jaxkern {

inline constexpr int kTermKeys = 512;  // Key terms are computed for this many keys at once.

class ScoreRule {
 public:
  __device__ ScoreRule(const AttentionArgs& args, const Run& run)
      : args_(args), run_(run), scale_(softmax_scale(args) * kLog2E) {}

  // The whole block computes the terms of the tiles of keys from `key`.
  template <int kKeyTile>
  __device__ __forceinline__ void fill_terms(float (&terms)[kTermKeys], int key) const {
    const int real = run_.keys.end - key;
    const int count = min(kTermKeys, ceil_div(real, kKeyTile) * kKeyTile);
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      terms[i] = i < real ? to_base2(key_term(args_, run_.batch, run_.head, key + i)) : -INFINITY;
    }
  }

  // Whether a key before `end` may have a term other than 0.
  __device__ bool has_terms(int end) const {
    return end > run_.keys.end || args_.bias.data || args_.mask.data;
  }

  // For 16 queries from `query` and a tile of keys from `key`, whose key terms are `terms` or 0.
  // It leaves segments to the caller.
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
  template <int N, class F>
  __device__ __forceinline__ static void for_each(Scores<N>& scores, int query, int key, F f) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
      f(scores[i / 4][i % 4], query + lane / 4 + i / 2 % 2 * 8,
        key + i / 4 * 8 + lane % 4 * 2 + i % 2);
    }
  }

  // Padding reads the entry of the last real query or key, and its score is never used.
  __device__ const char* row_of(const ScoreArray& array, int query, int width) const {
    const int64_t start = row_start(array, run_.batch, run_.head, min(query, run_.queries.end - 1));
    return static_cast<const char*>(array.data) + start * width;
  }
  __device__ int index_of(const ScoreArray& array, int key) const {
    return min(key, run_.keys.end - 1) * array.key_stride;
  }

  template <int N>
  __device__ __forceinline__ void apply_pairwise(Scores<N>& scores, int query, int key) const {
    const ScoreArray &bias = args_.bias, &mask = args_.mask;
    if (bias.query_stride) {
      Floats::with(bias.dtype, [&](auto tag) {
        for_each(scores, query, key, [&](float& score, int q, int k) {
          const char* row = row_of(bias, q, byte_width(tag.value));
          score += to_base2(decode<tag.value>(load_float_bits(row, tag.value, index_of(bias, k))));
        });
      });
    }
    if (mask.query_stride) {
      for_each(scores, query, key, [&](float& score, int q, int k) {
        if (!row_of(mask, q, 1)[index_of(mask, k)]) score = -INFINITY;
      });
    }
  }

  const AttentionArgs& args_;
  const Run& run_;
  const float scale_;
};

}  // namespace jaxkern

// The online softmax of 16 queries. Each thread has a part of two rows; see scores.cuh.
#pragma once

#include "attention/scores.cuh"

namespace jaxkern {

// These combine a value over the four lanes that share a row. The whole warp calls them.
__device__ __forceinline__ float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}

__device__ __forceinline__ float row_sum(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

// For a row whose weights are 2^(score - origin) and add up to `total`, which is 0 without a key.
__device__ __forceinline__ void write_total(const AttentionArgs& args, int64_t row, float origin,
                                            float total) {
  if (total == 0.f) origin = -INFINITY;
  if (args.totals) args.totals[row] = {origin, total};
  if (args.logsumexp) args.logsumexp[row] = (origin + __log2f(total)) * (1 / kLog2E);
}

class OnlineSoftmax {
 public:
  // Turns scores into unnormalized weights, and rescales the weighted sum so far to match.
  template <int N, int D>
  __device__ __forceinline__ void update(Scores<N>& scores, float (&out)[D][4]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float largest = max_[h];
#pragma unroll
      for (auto& score : scores) largest = fmaxf(largest, fmaxf(score[2 * h], score[2 * h + 1]));
      largest = row_max(largest);
      // While a row has seen no key, -inf - -inf must not make a NaN.
      const float origin = largest == -INFINITY ? 0.f : largest;
      const float correction = fast_exp2(max_[h] - origin);
      max_[h] = largest;
      sum_[h] *= correction;
#pragma unroll
      for (int i = 2 * h; i < 2 * h + 2; ++i) {
#pragma unroll
        for (auto& score : scores) {
          score[i] = fast_exp2(score[i] - origin);
          sum_[h] += score[i];
        }
#pragma unroll
        for (auto& part : out) part[i] *= correction;
      }
    }
  }

  __device__ float total(int h) const { return row_sum(sum_[h]); }
  __device__ float origin(int h) const { return max_[h]; }

 private:
  float max_[2] = {-INFINITY, -INFINITY};
  float sum_[2] = {0.f, 0.f};  // Over this thread's keys only.
};

}  // namespace jaxkern

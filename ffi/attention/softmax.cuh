// The online softmax of 16 queries. Each thread has a part of two rows; see scores.cuh.
#pragma once

#include "attention/scores.cuh"

namespace jaxkern {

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
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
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

  // The sum of the weights of row h, which is 0 if it saw no key. The whole warp calls this.
  __device__ float total(int h) const {
    const float half = sum_[h] + __shfl_xor_sync(~0u, sum_[h], 1);
    return half + __shfl_xor_sync(~0u, half, 2);
  }

  __device__ float logsumexp(int h, float total) const { return (max_[h] + log2f(total)) / kLog2E; }

 private:
  float max_[2] = {-INFINITY, -INFINITY};
  float sum_[2] = {0.f, 0.f};  // Over this thread's keys only.
};

}  // namespace jaxkern

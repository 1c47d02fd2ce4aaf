// What turns a product of Q and K into a score: the scale, the bias and everything that hides keys.
//
// A hidden key's score is -inf. A thread holds scores as mma.sync and wgmma leave them:
// scores[n][2 * h + e] belongs to query lane / 4 + 8 * h and key 8 * n + 2 * (lane % 4) + e.
#pragma once

#include <cfloat>

#include "attention/run.cuh"

namespace jaxkern {

template <int N>
using Scores = float[N][4];

// Only a bias of -inf hides a key, so the most negative floats must stay finite in base 2.
__device__ __forceinline__ float to_base2(float bias) {
  const float scaled = bias * kLog2E;
  return scaled == -INFINITY && bias != -INFINITY ? -FLT_MAX : scaled;
}

__device__ __forceinline__ float softmax_scale(const AttentionArgs& args) {
  return args.scale * (args.traced_scale ? *args.traced_scale : 1.f);
}

// Hides the keys outside each row's span, whatever their scores were. The tile starts at `key`.
template <int N>
__device__ __forceinline__ void hide(Scores<N>& scores, const Array<Span, 2>& spans, int key) {
  static_assert(N <= 16, "a row's scores have a bit each");
  const auto bits_before = [&](int bound) {
    const int ahead = max(bound - key - static_cast<int>(threadIdx.x % 4 * 2), 0);
    return __funnelshift_lc(~0u, 0, ahead / 8 * 2 + min(ahead % 8, 2));
  };
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const uint32_t seen = bits_before(spans[h].end) & ~bits_before(spans[h].first);
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      if (!(seen & 1u << i)) scores[i / 2][2 * h + i % 2] = -INFINITY;
    }
  }
}

}  // namespace jaxkern

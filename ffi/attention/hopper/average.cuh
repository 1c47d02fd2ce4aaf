// The softmax-weighted average of V for a slab of queries, built up from tiles of scores.
//
// Weights are 2^(unit * (score - origin)), and any origin will do so long as they stay in range. So
// it starts as the largest score of the first tile, and moves only when a weight turns out too
// large. That spares later tiles the search. Whether a row's origin moves depends on that row
// alone, so its bits never depend on padding or on another sequence's values.
#pragma once

#include <cutlass/arch/barrier.h>

#include "attention/hopper/products.cuh"
#include "attention/softmax.cuh"

namespace jaxkern::hopper {

// Further columns for a tile of V. It must lie above that in shared memory.
template <DType T>
struct alignas(1024) Ones {
  uint4 chunks[16 * kSwizzleBytes / 16];

  // A warpgroup calls this, before a barrier.
  __device__ void fill() {
    const uint32_t pair = encode_pair<T>(1.f, 1.f);
    chunks[threadIdx.x % kWarpgroup] = {pair, pair, pair, pair};
    cutlass::arch::fence_view_async_shared();
  }
};

template <DType T, int kKeys, int kDim>
class Average {
 public:
  using Values = Tile<kKeys, 2 * kDim>;
  using Weights = LeftOperand<kKeys>;

  // Narrow heads leave the tensor cores idle, so those add up the weights too, as columns of ones.
  static constexpr bool kUsesOnes = kDim <= 64;
  float sums[kDim / 8 + kUsesOnes][4];

  // `unit` is positive.
  __device__ explicit Average(float unit) : unit_(unit) {}

  __device__ __forceinline__ void clear() { memset(sums, 0, sizeof(sums)); }

  // Sets a tile's weights, and moves the origins that have to.
  __device__ __forceinline__ void weigh(const Scores<kKeys / 8>& scores, Weights& weights,
                                        bool first) {
    move_origins(scores, first);
    totals_ = totals_ + exponentiate(scores, weights);
  }

  // The same, unless an origin may have to move in some real row of the warp. Says whether it did.
  // This thread's first row is `ahead` rows above the padding, which may hold anything.
  __device__ __forceinline__ bool try_weigh(const Scores<kKeys / 8>& scores, Weights& weights,
                                            int ahead) {
    const auto totals = exponentiate(scores, weights);
    const auto fails = [&](int h) { return (ahead > 8 * h) & is_suspect(weights, totals, h); };
    if (__any_sync(~0u, fails(0) | fails(1))) return false;
    totals_ = totals_ + totals;
    return true;
  }

  // Starts adding the weighted values to the sums, or without `add` replaces those. `ones` counts
  // only if kUsesOnes.
  __device__ __forceinline__ void start(Weights& weights, const Values& values, const void* ones,
                                        bool add = true) {
    pin(weights);
    if (add) pin(sums);
    cute::warpgroup_arrive();
    // The second panel of each step is the ones.
    constexpr int kStepBytes = 16 * Values::kRowBytes;
    const uint64_t first =
        kUsesOnes ? descriptor<Values::kRowBytes>(&values, 0, ones) : values.operand();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const uint32_t* p = weights[step];
      multiply<CuteElement<T>, cute::SM90::GMMA::Major::MN>(
          sums, add || step > 0, advanced(first, step * kStepBytes, kUsesOnes), p[0], p[1], p[2],
          p[3]);
    }
    cute::warpgroup_commit_batch();
  }

  // The sum of the weights of row h, which is 0 if it saw no key. The whole warp calls this.
  __device__ float total(int h) const {
    if constexpr (kUsesOnes) return sums[kDim / 8][2 * h];
    return row_sum(totals_[h]);
  }

  // In base 2.
  __device__ float origin(int h) const { return fmaxf(origin_[h] * unit_, -FLT_MAX); }

 private:
  using Pair = Array<float, 2>;  // For a thread's two rows.

  // How far a weight may rise above 1. Where the total is of unrounded weights, one that outweighs
  // all others has to be 1, or its rounding would show in the result.
  static constexpr int kMostBits = !kUsesOnes ? 8 : T == DType::kF16 ? 15 : 31;
  static constexpr float kSuspect = 1 << (kMostBits - 1);

  __device__ __forceinline__ void move_origins(const Scores<kKeys / 8>& scores, bool first) {
    const auto shifts = Pair::of([&](int h) {
      float even = scores[0][2 * h], odd = scores[0][2 * h + 1];
#pragma unroll
      for (int n = 1; n < kKeys / 8; ++n) {
        even = fmaxf(even, scores[n][2 * h]), odd = fmaxf(odd, scores[n][2 * h + 1]);
      }
      const float largest = row_max(fmaxf(even, odd)), rise = (largest - origin_[h]) * unit_;
      if (rise > kMostBits) origin_[h] = largest;
      return rise > kMostBits ? -rise : 0.f;
    });
    if (first || !__any_sync(~0u, shifts[0] + shifts[1] < 0.f)) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float factor = fast_exp2(shifts[h]);
      totals_[h] *= factor;
#pragma unroll
      for (auto& sum : sums) sum[2 * h] *= factor, sum[2 * h + 1] *= factor;
    }
  }

  __device__ __forceinline__ Pair exponentiate(const Scores<kKeys / 8>& scores,
                                               Weights& weights) const {
    Pair totals;
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float low = fast_exp2((scores[n][2 * h] - origin_[h]) * unit_);
        const float high = fast_exp2((scores[n][2 * h + 1] - origin_[h]) * unit_);
        weights[n / 2][n % 2 * 2 + h] = encode_pair<T>(low, high);
        totals[h] = n == 0 ? low + high : totals[h] + (low + high);
      }
    }
    return totals;
  }

  __device__ __forceinline__ static bool is_suspect(const Weights& weights, const Pair& totals,
                                                    int h) {
    if constexpr (!kUsesOnes) return totals[h] > kSuspect;
    // Positive floats are ordered as their bits are.
    const uint32_t limit = encode_pair<T>(kSuspect, kSuspect);
    uint32_t largest = limit;
#pragma unroll
    for (const auto& four : weights) largest = __vimax3_u16x2(largest, four[h], four[h + 2]);
    return largest != limit;
  }

  const float unit_;
  float origin_[2] = {-FLT_MAX, -FLT_MAX};  // Finite, because -inf - -inf is NaN.
  Pair totals_ = {};                        // Over this thread's keys, if not kUsesOnes.
};

}  // namespace jaxkern::hopper

// Dequantizes in the dtype of x, with scales and offsets that a thread keeps in its registers.
#pragma once

#include "linear/linear.h"
#include "linear/weight_only/codes.cuh"

namespace jaxkern::weight_only {

// For a thread's two neighbouring columns. A span is a stretch of the depth within one group. The
// four lanes that share the columns hold the terms of a span each, and fetch the next four
// meanwhile.
//
// A rounded offset would shift a whole group the same way, and such errors add up. So a value is
// (code + shift) * scale + rest, where the sum is exact and the rest is usually tiny.
template <DType kInput, DType kCodes>
class TermWindow {
  using Widen = Widening<kInput, kCodes>;

 public:
  // The terms at one depth.
  struct Terms {
    uint32_t scale_and_rest[2];
    uint32_t addends;  // For Widening, with the shift of each column.

    __device__ __forceinline__ uint32_t apply(const Widen& widen, uint32_t bytes, int h) const {
      const auto terms = Widen::two(scale_and_rest[h]);
      const auto addend = h ? Widen::two(addends).y : Widen::two(addends).x;
      return Widen::fma(widen.widened(bytes, {addend, addend}), {terms.x, terms.x},
                        {terms.y, terms.y});
    }
  };

  __device__ TermWindow(const Product& product, const Scales& groups, const int& span_log)
      : product_(product), groups_(groups), span_log_(span_log) {}

  // `depth` is the start of a span.
  __device__ __forceinline__ void start(int column, int depth) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      first_[h] = opaque(groups_.index(min(column + h, product_.columns - 1), 0));
    }
    depth_ = depth + (threadIdx.x % 4 << span_log_);
    fetch();
  }

  // Call it at least at every fourth span, with the depth that is done since `start`.
  __device__ __forceinline__ void move_to(int done) {
    if (done & ((4 << span_log_) - 1)) return;
    // Any code plus such a shift fits the 8 significant bits of bfloat16.
    constexpr float kHalf = 1 << (bit_width(kCodes) - 1), kSteps = 128 / kHalf;
    constexpr float kRounds = 0x1.8p23f / kSteps, kMost = kHalf - 1;
    float addends[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [scale, offset] = next_[h];
      const float wanted = fminf(fmaxf(offset * rough_reciprocal(scale), -kMost), kMost);
      const float shift = __fadd_rn(wanted, kRounds) - kRounds;
      held_.scale_and_rest[h] = encode_pair<kInput>(scale * Widen::kShrink, offset - shift * scale);
      addends[h] = (shift - kHalf) / Widen::kShrink;
    }
    held_.addends = encode_pair<kInput>(addends[0], addends[1]);
    fetch();
  }

  __device__ __forceinline__ Terms at(int done) const {
    const auto take = [&](uint32_t word) { return __shfl_sync(~0u, word, done >> span_log_, 4); };
    return {{take(held_.scale_and_rest[0]), take(held_.scale_and_rest[1])}, take(held_.addends)};
  }

 private:
  __device__ __forceinline__ void fetch() {
    const int group = groups_.group.divide(min(depth_, product_.depth - 1));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      read(next_[h].scale, groups_.scale, first_[h] + group);
      read(next_[h].bias, groups_.offset, first_[h] + group);
    }
    depth_ += 4 << span_log_;
  }

  // Into the same register, since a move would wait for it. The next terms come into L2 too.
  __device__ __forceinline__ static void read(float& term, const float* terms, int64_t index) {
    asm volatile("{.reg .pred p; setp.ne.u64 p, %1, 0; @p ld.global.L2::256B.f32 %0, [%2];}"
                 : "+f"(term)
                 : "l"(terms), "l"(terms + index));
  }

  __device__ __forceinline__ static float rough_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }

  const Product& product_;
  const Scales& groups_;
  const int& span_log_;
  int64_t first_[2];
  int depth_;
  Terms held_;
  Affine next_[2] = {};
};

}  // namespace jaxkern::weight_only

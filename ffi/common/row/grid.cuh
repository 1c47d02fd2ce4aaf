// From the range of a group to its scale and offset. jaxkern/codec.py is the definition.
#pragma once

#include <cfloat>

#include "common/row/fold.cuh"

namespace jaxkern {

// A symmetric group uses only `high`, for its largest magnitude.
struct Range {
  float low = INFINITY;
  float high = -INFINITY;

  __device__ Range operator+(const Range& other) const {
    return {Min{}(low, other.low), Max{}(high, other.high)};
  }

  // Takes in the values that `visit(f)` calls f for.
  template <bool kSymmetric, class Visit>
  __device__ __forceinline__ void cover(Visit visit) {
    visit([&](float value) {
      if constexpr (!kSymmetric) low = Min{}(low, value);
      high = Max{}(high, kSymmetric ? fabsf(value) : value);
    });
  }
};

struct Grid {
  float scale = 1.f;
  float offset = 0.f;
};

class GridRule {
 public:
  GridRule() = default;

  GridRule(DType codes, const Sink& sink) : full_range_(sink.full_range) {
    const float largest = codes == DType::kI8 ? 127.f : codes == DType::kI4 ? 7.f : 448.f;
    below_ = largest + 1.f;
    per_step_ = 1.f / (sink.full_range ? below_ : sink.symmetric ? largest : largest + .5f);
  }

  // The scale is 1 if there is no range, NaN if that is not finite, and never so small that its
  // reciprocal overflows.
  template <bool kSymmetric>
  __device__ __forceinline__ Grid fit(Range range) const {
    const auto [low, high] = range;
    const float reach = kSymmetric ? high : high / 2 - low / 2;
    const bool flat = high == (kSymmetric ? 0.f : low);
    const float scale = fmaf(reach, 0.f, flat ? 1.f : fmaxf(reach * per_step_, FLT_MIN));
    if (kSymmetric) return {scale};
    const float middle = opaque(high / 2 + low / 2), lifted = opaque(low + below_ * scale);
    return {scale, flat ? low : full_range_ ? middle : lifted};
  }

 private:
  float per_step_;  // One over the steps from the middle of the grid to its end.
  float below_;     // The codes below 0.
  bool full_range_;
};

}  // namespace jaxkern

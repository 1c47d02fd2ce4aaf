// Numbers tiles down a band of rows and then to the right, so that those which run at the same time
// find each other's operands in L2.
#pragma once

#include "linear/linear.h"

namespace jaxkern {

// A tile's first row, the row after its last, and its first column.
struct TilePlace {
  int top;
  int end;
  int left;
};

template <int kRows, int kColumns>
class Bands {
 public:
  explicit Bands(const Product& product)
      : down_(ceil_div(product.rows, kRows)),
        per_band_(kHeight * ceil_div(product.columns, kColumns)) {}

  __host__ __device__ int64_t count() const {
    return int64_t{down_} * (per_band_.value() / kHeight);
  }

  __device__ __forceinline__ TilePlace at(const Product& product, int number) const {
    const int band = per_band_.divide(number), within = number - band * per_band_.value();
    const unsigned height = min(kHeight, down_ - band * kHeight);
    const int right = height == 1 ? within : within / height;
    const int top = (band * kHeight + within - right * height) * kRows;
    return {top, min(top + kRows, product.rows), right * kColumns};
  }

 private:
  static constexpr int kHeight = 8;

  int down_;
  Divisor per_band_;
};

}  // namespace jaxkern

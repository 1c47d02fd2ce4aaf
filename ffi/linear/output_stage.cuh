// From a matmul's sums to its stored results: the scales, the bias, the activation and the
// rounding.
#pragma once

#include "common/fragment.cuh"
#include "linear/activations.cuh"

namespace jaxkern {

// The terms of one column of a product. A scale of x that all rows share is part of them.
// Reading and decoding are apart, so that other work can hide the latency.
class ProductTerms {
 public:
  ProductTerms() = default;

  __device__ __forceinline__ ProductTerms(const Product& product, int column) {
    column = min(column, product.columns - 1);
    weight_scale_ = product.weight.scales.of(column);
    x_scale_ = product.x.scales.row_stride ? 1.f : product.x.scales.of(0);
    bias_ = load_float_bits(product.bias, column);
  }

  __device__ __forceinline__ Affine decode(const Product& product) const {
    return {weight_scale_ * x_scale_, decode_float(product.bias.dtype, bias_)};
  }

  // The scale that a row has beyond these.
  __device__ __forceinline__ static float row_scale(const Product& product, int row) {
    return product.x.scales.row_stride ? product.x.scales.scale[min(row, product.rows - 1)] : 1.f;
  }

 private:
  float weight_scale_;
  float x_scale_;
  uint32_t bias_;
};

// A thread's values, where they are a few neighbours in each of a few rows.
template <int kRowCount, int kWidth>
struct Patch {
  static constexpr int kRows = kRowCount;
  float at[kRows][kWidth];

  template <class F>
  __device__ __forceinline__ void each(F f) {
#pragma unroll
    for (int i = 0; i < kRows * kWidth; ++i) f(at[i / kWidth][i % kWidth], i / kWidth);
  }
};

// The end of `linear`. `values` is a Fragment or a Patch, and `store` is as for store_rounded.
template <class Values, class Store>
__device__ __forceinline__ void activate_and_store(Values& values, const LinearOutput& output,
                                                   float factor, Store store) {
  if (Float8Gelu::serves(output, factor)) {
    const Float8Gelu gelu(output.activation, factor);
    return store(Tag<DType::kF8>{}, [&](float low, float high, int) { return gelu(low, high); });
  }
  with_activation(output.activation, [&](auto function) {
    values.each([&](float& value, int) { value = function(value); });
  });
  store_rounded(output.out.dtype, Array<float, Values::kRows>::of([&](int) { return factor; }),
                store);
}

// Stores kCount neighbours at once, where they lie in the result and above the row `end`. kCount
// divides `column` and the result's width.
template <DType T, int kCount>
class Neighbours {
 public:
  __device__ __forceinline__ Neighbours(const LinearOutput& output, int end, int row, int column)
      : first_(static_cast<char*>(output.out.data) +
               (int64_t{row} * output.width + column) * byte_width(T)),
        width_(output.width),
        rows_(column < output.width ? end - row : 0) {}

  // In a row further down. `pair(i)` gives the bits of values i and i + 1.
  template <class Pair>
  __device__ __forceinline__ void store(int below, Pair pair) const {
    using Unit = std::conditional_t<is_code(T) && kCount == 2, uint16_t, decltype(pair(0))>;
    using Units = Array<Unit, kBytes / sizeof(Unit)>;
    struct alignas(kBytes < 16 ? kBytes : 16) Bits {
      Units units;
    };
    const Bits bits{Units::of([&](int i) {
      if constexpr (is_code(T) && kCount > 2) {
        return __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410);
      } else {
        return pair(2 * i);
      }
    })};
    if (below < rows_)
      *reinterpret_cast<Bits*>(first_ + int64_t{width_} * (below * byte_width(T))) = bits;
  }

 private:
  static constexpr int kBytes = kCount * byte_width(T);

  char* first_;
  int width_;
  int rows_;
};

}  // namespace jaxkern

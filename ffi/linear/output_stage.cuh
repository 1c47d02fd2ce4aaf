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

// The end of `linear`. `values` is a Fragment or its like, and `store` is as for store_rounded.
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

}  // namespace jaxkern

// `linear` under differentiation: each tile is stored before its activation too.
#pragma once

#include "linear/hopper/linear.cuh"
#include "linear/training.h"

namespace jaxkern::hopper {

template <DType T>
struct StoredTwice {
  template <class Values>
  class Output : public ActivatedOutput<Values> {
    using Base = ActivatedOutput<Values>;

   public:
    struct Params : Base::Params {
      CUtensorMap product_map;
    };

    static cudaError_t describe(Params& params, const Product& product,
                                const OutputAndProduct& output, int cluster) {
      return first_error({
          Base::describe(params, product, output, cluster),
          describe_boxes(params.product_map, output.product, T, product.rows, output.width),
      });
    }

    __device__ Output(const Product& product, const Params& params, typename Base::Shared& shared,
                      int warp)
        : Base(product, params, shared, warp), params_(params), boxes_(shared.staging[warp]) {}

    __device__ __forceinline__ void finish(Values& values, int row, int column) {
      const auto round = [](float low, float high, int) { return encode_pair<T>(low, high); };
      boxes_.template write<T>(values, params_.product_map, row, column, round);
      with_activation(params_.output.activation, [&](auto function) {
        values.each([&](float& value, int) { value = function(value); });
      });
      boxes_.template write<T>(values, params_.map, row, column, round);
    }

   private:
    const Params& params_;
    typename Base::Boxes boxes_;
  };
};

template <DType kInput>
cudaError_t linear_and_product(const Product& product, const OutputAndProduct& output,
                               const Tiling& tiling, Stream stream) {
  return launch_tiling<kInput, StoredTwice<kInput>::template Output>(product, output, tiling,
                                                                     stream);
}

}  // namespace jaxkern::hopper

// What the gradient of a matmul's activation needs.
#pragma once

#include "common/row_gradient.h"
#include "linear/linear.h"

namespace jaxkern {

// `x` is the product. A column has one sum, for the bias.
cudaError_t activation_backward(const RowGradient& args, Activation activation,
                                cudaStream_t stream);

struct OutputAndProduct : LinearOutput {
  void* product;  // Like `out`, before the activation.
};

namespace hopper {

// `linear`, with both results in the dtype of the operands.
template <DType kInput>
cudaError_t linear_and_product(const Product& product, const OutputAndProduct& output,
                               const Tiling& tiling, Stream stream);

}  // namespace hopper
}  // namespace jaxkern

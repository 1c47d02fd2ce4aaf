// The product x @ weight^T + bias, followed by an activation or by the residual add and norm.
#pragma once

#include "common/operands.h"
#include "norm/norm.h"

namespace jaxkern {

struct Product {
  // `x` is [rows, depth] and `weight` is [columns, depth], in the same 16-bit or 8-bit dtype unless
  // the matmul is weight-only. Their rows are a multiple of 16 bytes, and have at most a scale
  // each.
  Source x;
  Source weight;
  Source bias;  // Optional.
  int rows;
  int columns;
  int depth;
  RealRows real;
  bool fast_accumulation;
};

// Returns `f(Tag<dtype>)` for the dtype of the operands.
template <class F>
cudaError_t with_input(const Product& product, F f) {
  switch (product.x.dtype) {
    case DType::kBF16: return f(Tag<DType::kBF16>{});
    case DType::kF16: return f(Tag<DType::kF16>{});
    case DType::kI8: return f(Tag<DType::kI8>{});
    case DType::kF8: return f(Tag<DType::kF8>{});
    default: return cudaErrorInvalidValue;
  }
}

enum class Activation : uint8_t { kNone, kGeluErf, kGeluTanh, kRelu, kSilu };

struct LinearOutput {
  Sink out;   // Floats, or 8-bit codes with one static scale.
  int width;  // Of `out`. Columns beyond those of the product get arbitrary values.
  Activation activation;
};

// How the work is cut up. It never changes the result beyond the order of rounding. One that was
// not compiled gives cudaErrorInvalidConfiguration.
struct Tiling {
  int rows;
  int columns;
  int cluster;  // The blocks in each.
  bool hopper;  // Whether it is for a kernel on wgmma.

  bool is_for_few_rows() const { return rows < 64; }
};

// The kernels for a few rows, where latency counts. They have no clusters.
namespace few_rows {

cudaError_t linear(const Product& product, const LinearOutput& output, const Tiling& tiling,
                   Stream stream);

// The matrices are as for Hopper's, and `scratch` holds the product. All blocks must fit on the
// card together, and one must hold a row.
cudaError_t linear_skip_layer_norm(const Product& product, const NormStage& norm, Scratch scratch,
                                   const Tiling& tiling, Stream stream);

}  // namespace few_rows

namespace portable {

// The width of `out` is a multiple of 8. float8 needs compute capability 8.9.
template <DType kInput>
cudaError_t linear(const Product& product, const LinearOutput& output, const Tiling& tiling,
                   Stream stream);

}  // namespace portable

// For a 16-bit x and a weight of integer codes, whose scales and offsets are `groups`. Those of the
// product's weight apply on top of them. The width of `out` is a multiple of 8.
namespace weight_only {

inline constexpr int kLeastGroup = 32;  // The depth and the size of a group are multiples of it.

template <DType kInput, DType kCodes>
cudaError_t on_mma(const Product& product, const Scales& groups, const LinearOutput& output,
                   const Tiling& tiling, Stream stream);

// A cluster is 1 block, or 2 that split the depth.
template <DType kInput, DType kCodes>
cudaError_t on_wgmma(const Product& product, const Scales& groups, const LinearOutput& output,
                     const Tiling& tiling, Stream stream);

}  // namespace weight_only

namespace hopper {

// A cluster is 1 or 2 tiles below each other. The rows of `out` are a multiple of 16 bytes.
template <DType kInput>
cudaError_t linear(const Product& product, const LinearOutput& output, const Tiling& tiling,
                   Stream stream);

// A cluster is as many tiles as a row takes. The norm's matrices have rows of a multiple of 16
// bytes and of 8 columns, and hold floats or symmetric 8-bit codes without groups.
template <DType kInput>
cudaError_t linear_skip_layer_norm(const Product& product, const NormStage& norm,
                                   const Tiling& tiling, Stream stream);

}  // namespace hopper
}  // namespace jaxkern

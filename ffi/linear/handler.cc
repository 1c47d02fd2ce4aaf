#include "common/call.h"
#include "handlers.h"
#include "linear/linear.h"

namespace jaxkern {
namespace {

Activation activation(std::string_view name) {
  if (name == "gelu_erf") return Activation::kGeluErf;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "silu") return Activation::kSilu;
  require(name.empty(), "activation", "is unknown");
  return Activation::kNone;
}

void require_whole_rows(std::string_view name, DType dtype, int width) {
  const int64_t bytes = int64_t{width} * byte_width(dtype);
  require(bytes % 16 == 0 && bytes <= kMaxExtent, name,
          "must have rows of a multiple of 16 bytes, up to 2^30");
}

Tiling read_tiling(const Call& call) {
  const auto integer = [&](std::string_view name) -> int { return call.attribute<int64_t>(name); };
  const Tiling tiling{integer("tile_rows"), integer("tile_columns"), integer("cluster")};
  require(tiling.cluster > 0, "cluster", "must be positive");
  return tiling;
}

}  // namespace

Product read_product(const Call& call) {
  const Buffer& x = call.input("x");
  Product product{.rows = x.rows(), .columns = call.input("weight").rows(), .depth = x.dim(-1)};
  product.x = call.source("x", product.rows, product.depth);
  product.weight = call.source("weight", product.columns, product.depth);
  product.bias = call.optional_vector("bias", product.columns);
  product.real = call.real_rows(x);
  product.fast_accumulation = call.attribute<bool>("fast_accumulation");
  require(product.depth > 0 && product.columns > 0, "weight", "must not be empty");
  require(product.x.dtype != DType::kF32, "x", "must hold 16-bit floats or 8-bit codes");
  require(product.weight.dtype == product.x.dtype, "weight", "must have the dtype of x");
  require(product.x.plain() && product.weight.plain(), "x and weight",
          "must have no int4, groups or offsets");
  require_whole_rows("x", product.x.dtype, product.depth);
  return product;
}

void run_linear(const Call& call) {
  const Product product = read_product(call);
  const Tiling tiling = read_tiling(call);
  const int width = call.output("out").dim(-1);
  require(width >= product.columns, "out", "must have a column for each row of weight");
  const LinearOutput output{call.simple_sink("out", product.rows, width), width,
                            activation(call.attribute<std::string_view>("activation"))};
  if (product.rows == 0) return;
  if (tiling.is_for_few_rows())
    return check_launch(few_rows::linear(product, output, tiling, call.stream()));

  require_whole_rows("out", output.out.dtype, width);
  check_launch(with_input(product, [&](auto tag) {
    return hopper::linear<decltype(tag)::value>(product, output, tiling, call.stream());
  }));
}

void run_linear_skip_layer_norm(const Call& call) {
  const Product product = read_product(call);
  const Tiling tiling = read_tiling(call);
  const NormStage norm = read_norm_stage(call, product.rows, product.columns);
  require(product.columns % 8 == 0, "weight", "must have a multiple of 8 rows");
  const auto require_plain = [&](std::string_view name, const auto& matrix) {
    if (!matrix.data) return;
    require(matrix.plain(), name, "must hold floats, or symmetric 8-bit codes without groups");
    require_whole_rows(name, matrix.dtype, product.columns);
  };
  require_plain("skip", norm.skip);
  require_plain("out", norm.out);
  require_plain("residual", norm.residual);
  if (product.rows == 0) return;
  if (tiling.is_for_few_rows()) {
    return check_launch(few_rows::linear_skip_layer_norm(product, norm, call.optional_scratch(),
                                                         tiling, call.stream()));
  }
  check_launch(with_input(product, [&](auto tag) {
    return hopper::linear_skip_layer_norm<decltype(tag)::value>(product, norm, tiling,
                                                                call.stream());
  }));
}

}  // namespace jaxkern

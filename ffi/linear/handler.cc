#include <utility>

#include "common/call.h"
#include "handlers.h"
#include "linear/linear.h"
#include "linear/training.h"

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
  const Tiling tiling{integer("tile_rows"), integer("tile_columns"), integer("cluster"),
                      call.attribute<bool>("hopper")};
  require(tiling.cluster > 0, "cluster", "must be positive");
  return tiling;
}

Product read_operands(const Call& call) {
  const Buffer& x = call.input("x");
  Product product{.rows = x.rows(), .columns = call.input("weight").rows(), .depth = x.dim(-1)};
  product.x = call.source("x", product.rows, product.depth);
  product.weight = call.source("weight", product.columns, product.depth);
  product.bias = call.optional_vector("bias", product.columns);
  product.real = call.real_rows(x);
  product.fast_accumulation = call.attribute<bool>("fast_accumulation");
  require(product.depth > 0 && product.columns > 0, "weight", "must not be empty");
  require_whole_rows("x", product.x.dtype, product.depth);
  return product;
}

// `multiple` is what the kernel needs of the width.
LinearOutput read_output(const Call& call, const Product& product, int multiple) {
  const int width = call.output("out").dim(-1);
  require(width >= product.columns, "out", "must have a column for each row of weight");
  require(width % multiple == 0, "out", "must have a multiple of 8 columns");
  return {call.simple_sink("out", product.rows, width), width,
          activation(call.attribute<std::string_view>("activation"))};
}

void launch_keeping_product(const Call& call, const Product& product, const LinearOutput& output,
                            const Tiling& tiling) {
  constexpr DType kDType = DType::kBF16;
  const Sink kept = call.sink("product", product.rows, output.width);
  require(tiling.hopper && product.x.dtype == kDType && output.out.dtype == kDType &&
              kept.dtype == kDType,
          "product", "needs Hopper's kernel, and bfloat16 throughout");
  require_whole_rows("out", kDType, output.width);
  check_launch(
      hopper::linear_and_product<kDType>(product, {output, kept.data}, tiling, call.stream()));
}

}  // namespace

Product read_product(const Call& call) {
  const Product product = read_operands(call);
  require(product.x.dtype != DType::kF32, "x", "must hold 16-bit floats or 8-bit codes");
  require(product.weight.dtype == product.x.dtype, "weight", "must have the dtype of x");
  require(product.x.plain() && product.weight.plain(), "x and weight",
          "must have no int4, groups or offsets");
  return product;
}

void run_linear(const Call& call) {
  const Product product = read_product(call);
  const Tiling tiling = read_tiling(call);
  const LinearOutput output =
      read_output(call, product, tiling.hopper || tiling.is_for_few_rows() ? 1 : 8);
  if (product.rows == 0) return;
  if (call.has_output("product")) return launch_keeping_product(call, product, output, tiling);
  if (tiling.is_for_few_rows())
    return check_launch(few_rows::linear(product, output, tiling, call.stream()));

  if (tiling.hopper) require_whole_rows("out", output.out.dtype, output.width);
  check_launch(with_input(product, [&](auto tag) {
    constexpr DType kInput = decltype(tag)::value;
    const auto kernel = tiling.hopper ? hopper::linear<kInput> : portable::linear<kInput>;
    return kernel(product, output, tiling, call.stream());
  }));
}

void run_activation_backward(const Call& call) {
  const Activation function = activation(call.attribute<std::string_view>("activation"));
  check_launch(activation_backward(read_row_gradient(call, 1), function, call.stream()));
}

void run_weight_only_linear(const Call& call) {
  using namespace weight_only;
  Product product = read_operands(call);
  const Tiling tiling = read_tiling(call);
  const LinearOutput output = read_output(call, product, 8);
  const Scales groups = std::exchange(product.weight.scales, {});
  if (call.has_input("column_scale")) {
    product.weight.scales = {call.input("column_scale").as<float>(product.columns), nullptr, 1};
  }
  const DType input = product.x.dtype, codes = product.weight.dtype;
  require(byte_width(input) == 2, "x", "must hold 16-bit floats");
  require(codes == DType::kI4 || codes == DType::kI8, "weight", "must hold integer codes");
  require(product.depth % kLeastGroup == 0 && groups.group.value() % kLeastGroup == 0, "weight",
          "must have rows and groups of a multiple of 32 codes");
  if (product.rows == 0) return;
  const auto kernel_for = [&]<DType kInput>(Tag<kInput>) {
    if (codes == DType::kI4) {
      return tiling.hopper ? on_wgmma<kInput, DType::kI4> : on_mma<kInput, DType::kI4>;
    }
    return tiling.hopper ? on_wgmma<kInput, DType::kI8> : on_mma<kInput, DType::kI8>;
  };
  const auto kernel =
      input == DType::kF16 ? kernel_for(Tag<DType::kF16>{}) : kernel_for(Tag<DType::kBF16>{});
  check_launch(kernel(product, groups, output, tiling, call.stream()));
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

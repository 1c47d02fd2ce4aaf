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

void require_rows_of_vectors(const Buffer& buffer) {
  const int64_t bytes = int64_t{buffer.dim(-1)} * byte_width(buffer.dtype());
  require(bytes % 16 == 0 && bytes <= kMaxExtent, buffer.name(),
          "must have rows of a multiple of 16 bytes, up to 2^30");
}

auto kernel_for(DType dtype) {
  switch (dtype) {
    case DType::kBF16: return linear<DType::kBF16>;
    case DType::kF16: return linear<DType::kF16>;
    case DType::kI8: return linear<DType::kI8>;
    case DType::kF8: return linear<DType::kF8>;
    default: throw std::invalid_argument("x must hold 16-bit floats or 8-bit codes");
  }
}

}  // namespace

void run_linear(const Call& call) {
  const Buffer &x = call.input("x"), &weight = call.input("weight");
  LinearArgs args{};
  args.rows = x.rows();
  args.depth = x.dim(-1);
  args.columns = weight.rows();
  args.x = call.source("x", args.rows, args.depth);
  args.weight = call.source("weight", args.columns, args.depth);
  args.bias = call.optional_vector("bias", args.columns);
  args.out = call.simple_sink("out", args.rows, args.columns);
  args.real = call.real_rows(x);
  args.activation = activation(call.attribute<std::string_view>("activation"));
  args.fast_accumulation = call.attribute<bool>("fast_accumulation");
  require(args.depth > 0, "x", "must not have an empty last axis");
  require(args.weight.dtype == args.x.dtype, "weight", "must have the dtype of x");
  require(args.x.plain() && args.weight.plain(), "x and weight", "must have no groups or offsets");
  for (const Buffer& buffer : {x, weight, call.output("out")}) require_rows_of_vectors(buffer);

  const auto integer = [&](std::string_view name) -> int { return call.attribute<int64_t>(name); };
  const Tiling tiling{integer("tile_rows"), integer("tile_columns"), integer("cluster")};
  require(tiling.cluster == 1 || tiling.cluster == 2, "cluster", "must be 1 or 2");
  check_launch(kernel_for(args.x.dtype)(args, tiling, call.stream()));
}

}  // namespace jaxkern

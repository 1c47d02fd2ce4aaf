#include <algorithm>

#include "common/call.h"
#include "handlers.h"
#include "norm/backward.h"
#include "norm/norm.h"

namespace jaxkern {

NormStage read_norm_stage(const Call& call, int rows, int width) {
  NormStage norm{};
  if (call.has_input("skip")) norm.skip = call.source("skip", rows, width);
  require(call.has_input("gamma"), "gamma", "is a missing operand");
  norm.gamma = call.optional_vector("gamma", width);
  norm.beta = call.optional_vector("beta", width);
  norm.premultiply = call.optional_vector("out_premultiply", width);
  norm.out = call.sink("out", rows, width);
  if (call.has_output("residual")) norm.residual = call.sink("residual", rows, width);
  norm.epsilon = call.attribute<float>("epsilon");
  norm.rms = call.attribute<bool>("rms");
  norm.post_norm = call.attribute<bool>("post_norm");
  return norm;
}

void run_skip_layer_norm(const Call& call) {
  const int rows = call.input("x").rows(), width = call.input("x").dim(-1);
  NormArgs args{read_norm_stage(call, rows, width), call.source("x", rows, width),
                call.optional_vector("bias", width), rows, width};
  args.real = call.real_rows(call.input("x"));
  args.interleaved = call.attribute<bool>("interleaved");
  if (args.interleaved) {
    require(args.width % 32 == 0, "x", "must have a multiple of 32 channels to be interleaved");
    require(int64_t{args.width} * call.input("x").dim(-2) <= int64_t{1} << 35, "x",
            "must have at most 2^35 elements in an interleaved matrix");
    args.real.period = std::max(call.input("x").dim(-2), 1);
  }
  args.scratch = call.optional_scratch();
  check_launch(skip_layer_norm(args, call.stream()));
}

void run_norm_backward(const Call& call) {
  NormBackwardArgs args{read_row_gradient(call, 3)};
  require(args.width <= kMaxBackwardWidth, "x", "must have up to 9216 columns");
  if (call.has_input("skip")) args.skip = floats_like_x(call, "skip");
  if (call.has_input("total_cotangent")) {
    args.total_cotangent = floats_like_x(call, "total_cotangent");
  }
  require(call.has_input("gamma"), "gamma", "is a missing operand");
  args.gamma = call.optional_vector("gamma", args.width);
  args.bias = call.optional_vector("bias", args.width);
  args.epsilon = call.attribute<float>("epsilon");
  args.rms = call.attribute<bool>("rms");
  check_launch(norm_backward(args, call.stream()));
}

}  // namespace jaxkern

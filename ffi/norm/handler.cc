#include <algorithm>

#include "common/call.h"
#include "handlers.h"
#include "norm/norm.h"

namespace jaxkern {

void run_skip_layer_norm(const Call& call) {
  NormArgs args{};
  args.rows = call.input("x").rows();
  args.width = call.input("x").dim(-1);
  args.x = call.source("x", args.rows, args.width);
  if (call.has_input("skip")) args.skip = call.source("skip", args.rows, args.width);
  args.bias = call.optional_vector("bias", args.width);
  require(call.has_input("gamma"), "gamma", "is a missing operand");
  args.gamma = call.optional_vector("gamma", args.width);
  args.beta = call.optional_vector("beta", args.width);
  args.premultiply = call.optional_vector("out_premultiply", args.width);
  args.out = call.sink("out", args.rows, args.width);
  if (call.has_output("residual")) args.residual = call.sink("residual", args.rows, args.width);
  args.real = call.real_rows(call.input("x"));
  args.interleaved = call.attribute<bool>("interleaved");
  if (args.interleaved) {
    require(args.width % 32 == 0, "x", "must have a multiple of 32 channels to be interleaved");
    require(int64_t{args.width} * call.input("x").dim(-2) <= int64_t{1} << 35, "x",
            "must have at most 2^35 elements in an interleaved matrix");
    args.real.period = std::max(call.input("x").dim(-2), 1);
  }
  args.scratch = call.optional_scratch();
  args.epsilon = call.attribute<float>("epsilon");
  args.rms = call.attribute<bool>("rms");
  args.post_norm = call.attribute<bool>("post_norm");
  check_launch(skip_layer_norm(args, call.stream()));
}

}  // namespace jaxkern

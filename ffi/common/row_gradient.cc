#include "common/row_gradient.h"

#include "common/call.h"

namespace jaxkern {

Source floats_like_x(const Call& call, const std::string& name) {
  require(is_float(call.input(name).dtype()), name, "must hold floats");
  return call.source(name, call.input("x").rows(), call.input("x").dim(-1));
}

RowGradient read_row_gradient(const Call& call, int sums) {
  const Buffer &x = call.input("x"), &of_parts = call.output("sums");
  RowGradient args{floats_like_x(call, "x"), floats_like_x(call, "cotangent")};
  args.width = x.dim(-1);
  args.groups = of_parts.count_before(-3);
  args.parts = of_parts.dim(-3);
  require(x.size() > 0 && args.width % 8 == 0, "x", "must have rows of a multiple of 8 columns");
  require(of_parts.size() > 0 && x.rows() % args.groups == 0 && args.parts < 1 << 16, "sums",
          "must have groups that divide the rows, with fewer than 2^16 parts");
  args.rows = x.rows() / args.groups;
  require(is_float(call.output("gradient").dtype()), "gradient", "must hold floats");
  args.gradient = call.sink("gradient", x.rows(), args.width);
  of_parts.aligned_data();
  args.sums = of_parts.as<float>(int64_t{of_parts.count_before(-2)} * sums * args.width);
  args.real = call.real_rows(x);
  return args;
}

}  // namespace jaxkern

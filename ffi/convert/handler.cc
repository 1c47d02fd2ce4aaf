#include "common/call.h"
#include "convert/convert.h"
#include "handlers.h"

namespace jaxkern {
namespace {

DType named_codes(std::string_view name) {
  if (name == "int8") return DType::kI8;
  if (name == "int4") return DType::kI4;
  require(name == "float8_e4m3fn", "out_codes", "is unknown");
  return DType::kF8;
}

ConvertArgs read_x(const Call& call) {
  ConvertArgs args{};
  args.rows = call.input("x").rows();
  args.width = call.input("x").dim(-1);
  args.x = call.source("x", args.rows, args.width);
  return args;
}

void restore(const Call& call, ConvertArgs args) {
  args.out = call.sink("out", args.rows, args.width);
  args.codes = args.out.dtype;
  require(is_float(args.codes), "out", "must hold floats");
  check_launch(convert(args, call.stream()));
}

}  // namespace

void run_quantize(const Call& call) {
  ConvertArgs args = read_x(call);
  require(is_float(args.x.dtype), "x", "must hold floats");
  args.premultiply = call.optional_vector("out_premultiply", args.width);
  args.out = call.sink("out", args.rows, args.width, /*rounded=*/true);
  args.codes = named_codes(call.attribute<std::string_view>("out_codes"));
  args.real = call.real_rows(call.input("x"));
  args.scratch = call.optional_scratch();
  check_launch(convert(args, call.stream()));
}

void run_pack_int4(const Call& call) {
  const Buffer &x = call.input("x"), &out = call.output("out");
  require(x.dtype() == DType::kI8, "x", "must be int8");
  require(out.dtype() == DType::kI4, "out", "must be int4");
  out.require_size(x.size());
  const Source codes{x.aligned_data(), x.dtype(), int64_t{x.rows()} * x.dim(-1)};
  check_launch(pack_int4({codes, out.aligned_data(), x.dim(-1), call.real_rows(x)}, call.stream()));
}

void run_dequantize(const Call& call) { restore(call, read_x(call)); }

void run_embedding_lookup(const Call& call) {
  ConvertArgs args{};
  args.rows = call.output("out").rows();
  args.width = call.input("table").dim(-1);
  args.table_rows = call.input("table").rows();
  args.x = call.source("table", args.table_rows, args.width);
  args.ids = call.input("ids").as<int32_t>(args.rows);
  args.offset = call.optional_ints("offset", 1);
  restore(call, args);
}

}  // namespace jaxkern

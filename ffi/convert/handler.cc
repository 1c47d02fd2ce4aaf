#include "common/call.h"
#include "convert/convert.h"
#include "handlers.h"

namespace jaxkern {

void run_convert(const Call& call) {
  ConvertArgs args{};
  args.rows = call.input("x").rows();
  args.width = call.input("x").dim(-1);
  args.x = call.source("x", args.rows, args.width);
  args.out = call.sink("out", args.rows, args.width);
  args.real = call.real_rows(call.input("x"));
  check_launch(convert(args, call.stream()));
}

void run_embedding_lookup(const Call& call) {
  ConvertArgs args{};
  args.rows = call.output("out").rows();
  args.width = call.input("table").dim(-1);
  args.table_rows = call.input("table").rows();
  args.x = call.source("table", args.table_rows, args.width);
  args.out = call.sink("out", args.rows, args.width);
  args.ids = call.input("ids").as<int32_t>(args.rows);
  args.offset = call.optional_ints("offset", 1);
  check_launch(convert(args, call.stream()));
}

}  // namespace jaxkern

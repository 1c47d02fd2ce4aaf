#include "common/call.h"
#include "handlers.h"
#include "tokens/sum_rows.h"
#include "tokens/tokens.h"

namespace jaxkern {
namespace {

// `whole` is [..., length, channels] and `part` is [..., keep, channels].
MoveArgs move_args(const Call& call, const Buffer& whole, const Buffer& part) {
  MoveArgs args{whole.aligned_data(), part.aligned_data()};
  args.sequences = whole.count_before(-2);
  args.length = whole.dim(-2);
  args.keep = part.dim(-2);
  args.indices = call.input("indices").as<int32_t>(part.rows());
  part.require_size(int64_t{args.sequences} * args.keep * whole.dim(-1));
  require(part.count_before(-2) == args.sequences && part.element_bytes() == whole.element_bytes(),
          part.name(), "must have the sequences and the dtype of x");
  const int64_t token_bytes = int64_t{whole.dim(-1)} * whole.element_bytes();
  require(token_bytes <= kMaxExtent, whole.name(), "has tokens of more than 2^30 bytes");
  args.token_bytes = token_bytes;
  return args;
}

}  // namespace

void run_sort_tokens(const Call& call) {
  const Buffer& indices = call.input("indices");
  const int64_t num_tokens = call.attribute<int64_t>("num_tokens");
  require(num_tokens > 0 && num_tokens <= kMaxSortedTokens, "num_tokens", "must be from 1 to 2^19");
  check_launch(sort_tokens(indices.as<int32_t>(indices.size()),
                           call.output("out").as<int32_t>(indices.size()), indices.rows(),
                           indices.dim(-1), num_tokens, call.stream()));
}

void run_sample_tokens(const Call& call) {
  const Buffer &tickets = call.input("tickets"), &out = call.output("out");
  const int rows = tickets.rows(), num_tokens = tickets.dim(-1), keep = out.dim(-1);
  require(keep <= num_tokens, "out", "must not be longer than the tickets");
  check_launch(select_tokens(tickets.as<uint32_t>(tickets.size()),
                             out.as<int32_t>(int64_t{rows} * keep), rows, num_tokens, keep,
                             call.stream()));
}

void run_pack_tokens(const Call& call) {
  const Buffer& mask = call.input("padding_mask");
  require(mask.dtype() == DType::kBool, "padding_mask", "must be boolean");
  require(mask.size() > 0 && mask.size() <= kMaxExtent && mask.dim(-1) <= kMaxPackedLength,
          "padding_mask", "must have from 1 to 2^30 tokens, and up to 2^23 in a sequence");
  const int64_t matrices = mask.count_before(-2);
  const auto ints = [&](std::string_view name, int64_t size) {
    return call.output(name).as<int32_t>(size);
  };
  const auto pairs = [&](std::string_view name, int64_t count) {
    ints(name, 2 * count);
    return static_cast<int2*>(call.output(name).aligned_data());
  };
  const int64_t groups = matrices * ceil_div(mask.dim(-2), kPackedGroup);
  check_launch(pack_tokens({.mask = static_cast<const uint8_t*>(mask.data()),
                            .matrices = static_cast<int>(matrices),
                            .sequences = mask.dim(-2),
                            .length = mask.dim(-1),
                            .places = ints("places", mask.size()),
                            .tokens = ints("tokens", mask.size()),
                            .count = ints("count", matrices),
                            .starts = ints("starts", mask.rows()),
                            .lengths = ints("lengths", mask.rows()),
                            .tiles = ints("tiles", mask.rows() + 2 * matrices),
                            .in_group = pairs("in_group", mask.rows()),
                            .of_groups = pairs("of_groups", groups)},
                           call.stream()));
}

void run_gather_tokens(const Call& call) {
  check_launch(gather_tokens(move_args(call, call.input("x"), call.output("out")), call.stream()));
}

void run_scatter_tokens(const Call& call) {
  const Buffer& out = call.output("out");
  const MoveArgs args = move_args(call, out, call.input("part"));
  int32_t* scratch = call.output("scratch").as<int32_t>(int64_t{args.sequences} * args.length);
  // The two are one buffer, unless x is a slice that XLA passes in place, as in a scan.
  const Buffer& x = call.input("x");
  x.require_size(out.size());
  require(x.element_bytes() == out.element_bytes(), "out", "must have the dtype of x");
  if (out.data() != x.data()) {
    check_launch(cudaMemcpyAsync(out.data(), x.data(), out.size() * out.element_bytes(),
                                 cudaMemcpyDeviceToDevice, call.stream()));
  }
  check_launch(scatter_tokens(args, scratch, call.stream()));
}

void run_sum_rows(const Call& call) {
  const Buffer &x = call.input("x"), &out = call.output("out"), &partials = call.output("partials");
  SumRowsArgs args{.matrices = out.count_before(-2), .rows = out.dim(-2), .width = out.dim(-1)};
  require(x.size() > 0 && out.size() > 0 && is_float(x.dtype()) && is_float(out.dtype()),
          "x and out", "must hold floats, and not be empty");
  require(args.width % 8 == 0 && args.width <= kMaxSummedWidth, "out",
          "must have a multiple of 8 columns, up to 2^23");
  args.count = x.rows() / args.matrices;
  args.x = call.source("x", args.entries(), args.width);
  args.out = call.sink("out", out.rows(), args.width);
  args.ids = call.input("ids").as<int32_t>(args.entries());
  args.offset = call.optional_ints("offset", 1);
  for (const auto name : {"bounds", "partials"}) call.output(name).aligned_data();
  args.order = call.output("order").as<int32_t>(int64_t{4} * args.entries());
  args.bounds = call.output("bounds").as<int32_t>(int64_t{2} * out.rows());
  args.partials = partials.as<float>(partials.size());
  require(partials.size() >= int64_t{args.stretches()} * args.width, "partials", "is too small");
  const Buffer& storage = call.output("storage");
  require(storage.size() > 0, "storage", "must not be empty");
  args.storage = {storage.as<float>(storage.size()), storage.size()};
  check_launch(sum_rows(args, call.stream()));
}

}  // namespace jaxkern

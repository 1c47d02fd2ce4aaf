#include <algorithm>

#include "attention/attention.h"
#include "common/call.h"
#include "handlers.h"

namespace jaxkern {
namespace {

ScoreArray score_array(const Call& call, std::string_view name, const AttentionArgs& args) {
  if (!call.has_input(name)) return {};
  const Buffer& buffer = call.input(name);
  int64_t dense = 1;
  const auto stride = [&](int extent, int full) {
    require(extent == 1 || extent == full, name, "must broadcast to [batch, heads, query, key]");
    const int64_t result = extent == 1 ? 0 : dense;
    dense *= extent;
    return result;
  };
  ScoreArray array{buffer.data(), buffer.dtype()};
  array.key_stride = stride(buffer.dim(-1), args.keys);
  array.query_stride = stride(buffer.dim(-2), args.queries);
  array.head_stride = stride(buffer.dim(-3), args.heads);
  array.batch_stride = stride(buffer.count_before(-3), args.batch);
  return array;
}

int window(const Call& call, std::string_view name) {
  return std::clamp<int64_t>(call.attribute<int64_t>(name), 0, kMaxExtent);
}

const char* floats(const Buffer& buffer, DType dtype, int64_t size) {
  require(buffer.dtype() == dtype && is_float(dtype), buffer.name(),
          "must hold floats of the query's dtype");
  buffer.require_size(size);
  return static_cast<const char*>(buffer.aligned_data());
}

// `args` has Q, K, V and their sizes.
void finish_and_launch(const Call& call, AttentionArgs args) {
  require(args.head_dim > 0 && args.head_dim % 8 == 0 &&
              args.head_dim <= kMaxHeadBytes / byte_width(args.dtype),
          "head_dim", "must be a multiple of 8, up to 512 bytes");
  require(args.heads > 0 && args.key_heads > 0 && args.heads % args.key_heads == 0, "heads",
          "must be a multiple of the key's heads");
  const int64_t rows = int64_t{args.batch} * args.queries * args.heads;
  require(rows <= kMaxExtent, "query", "has more than 2^30 rows");

  args.scale = call.attribute<float>("scale");
  if (call.has_input("traced_scale")) args.traced_scale = call.input("traced_scale").as<float>(1);
  args.window_left = window(call, "window_left");
  args.window_right = window(call, "window_right");
  args.bias = score_array(call, "bias", args);
  require(is_float(args.bias.dtype), "bias", "must hold floats");
  args.mask = score_array(call, "mask", args);
  require(!args.mask.data || args.mask.dtype == DType::kBool, "mask", "must be boolean");
  args.query_lengths = call.optional_ints("query_lengths", args.batch);
  args.key_lengths = call.optional_ints("key_lengths", args.batch);
  args.out = call.simple_sink("out", rows, args.head_dim);
  if (call.has_output("logsumexp")) args.logsumexp = call.output("logsumexp").as<float>(rows);
  if (rows == 0) return;
  args.full_precision = call.attribute<bool>("full_precision");
  const bool hopper = call.attribute<bool>("hopper");
  const auto kernel = args.dtype != DType::kF32        ? attention_on_halves
                      : hopper && !args.full_precision ? attention_in_tf32_on_hopper
                                                       : attention_on_floats;
  check_launch(kernel(args, call.stream()));
}

// Takes the query's sizes from a buffer that ends in [length, ..., heads, head_dim].
AttentionArgs query_sizes(const Buffer& query, int length_axis) {
  AttentionArgs args{};
  args.dtype = query.dtype();
  args.batch = query.count_before(length_axis);
  args.queries = query.dim(length_axis);
  args.heads = query.dim(-2);
  args.head_dim = query.dim(-1);
  return args;
}

int64_t token_bytes(const AttentionArgs& args, int heads) {
  return int64_t{heads} * args.head_dim * byte_width(args.dtype);
}

}  // namespace

void run_attention(const Call& call) {
  const Buffer &query = call.input("query"), &key = call.input("key");
  AttentionArgs args = query_sizes(query, -3);
  args.keys = key.dim(-3);
  args.key_heads = key.dim(-2);
  args.query_stride = token_bytes(args, args.heads);
  args.key_stride = token_bytes(args, args.key_heads);
  const int64_t key_size = int64_t{args.key_heads} * args.head_dim * args.keys * args.batch;
  args.query = floats(query, args.dtype, query.size());
  args.key = floats(key, args.dtype, key_size);
  args.value = floats(call.input("value"), args.dtype, key_size);
  finish_and_launch(call, args);
}

// Reads Q, K and V in place from a projection's result, [..., length, 3, heads, head_dim].
void run_packed_attention(const Call& call) {
  const Buffer& qkv = call.input("qkv");
  require(qkv.dim(-3) == 3, "qkv", "must be [..., length, 3, heads, head_dim]");
  AttentionArgs args = query_sizes(qkv, -4);
  args.keys = args.queries;
  args.key_heads = args.heads;
  const int64_t width = token_bytes(args, args.heads);
  args.query_stride = args.key_stride = 3 * width;
  args.query = floats(qkv, args.dtype, qkv.size());
  args.key = args.query + width;
  args.value = args.key + width;
  finish_and_launch(call, args);
}

}  // namespace jaxkern

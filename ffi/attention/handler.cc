#include <algorithm>
#include <utility>

#include "attention/attention.h"
#include "attention/backward/backward.h"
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
  array.key_stride =
      stride(buffer.dim(-1), std::max(args.keys, buffer.dim(-1)));  // It may be padded.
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

void read_packing(const Call& call, AttentionArgs& args) {
  const Buffer& starts = call.input("starts");
  require(args.query_lengths && args.key_lengths && args.queries == args.keys &&
              !args.has_key_terms() && !args.is_pairwise(),
          "starts", "needs both lengths, as many keys as queries, and no bias, mask or segments");
  args.packing = {starts.as<int32_t>(args.batch), std::max(starts.dim(-1), 1)};
  for (Strides* strides : {&args.query_strides, &args.key_strides, &args.out_rows}) {
    strides->batch = strides->token;
  }
}

// Completes arguments that have their sizes and their dtype.
void read_options(const Call& call, AttentionArgs& args) {
  require(args.head_dim > 0 && args.head_dim % 8 == 0 &&
              args.head_dim <= kMaxHeadBytes / byte_width(args.dtype),
          "head_dim", "must be a multiple of 8, up to 512 bytes");
  require(args.heads > 0 && args.key_heads > 0 && args.heads % args.key_heads == 0, "heads",
          "must be a multiple of the key's heads");
  const int64_t rows = args.rows();
  require(rows <= kMaxExtent, "query", "has more than 2^30 rows");

  args.scale = call.attribute<float>("scale");
  if (call.has_input("traced_scale")) args.traced_scale = call.input("traced_scale").as<float>(1);
  args.window_left = window(call, "window_left");
  args.window_right = window(call, "window_right");
  args.bias = score_array(call, "score_bias", args);
  require(is_float(args.bias.dtype), "score_bias", "must hold floats");
  args.mask = score_array(call, "mask", args);
  require(!args.mask.data || args.mask.dtype == DType::kBool, "mask", "must be boolean");
  args.query_lengths = call.optional_ints("query_lengths", args.batch);
  args.key_lengths = call.optional_ints("key_lengths", args.batch);
  args.segments = call.optional_ints("segments", int64_t{2} * args.batch * args.queries);
  args.out_rows = {int64_t{args.queries} * args.heads, args.heads, 1};
  if (call.has_input("starts")) read_packing(call, args);
}

// Takes the one query of each of the heads that share K and V for the queries of a single head.
void fold_heads(AttentionArgs& args) {
  require(args.queries == 1 && !args.bias.head_stride && !args.mask.head_stride &&
              !args.query_lengths && !args.segments &&
              std::min(args.window_left, args.window_right) == kMaxExtent,
          "folds_heads", "needs one query, and nothing that depends on its head or place");
  args.queries = args.heads / args.key_heads;
  args.heads = args.key_heads;
  for (Strides* strides : {&args.query_strides, &args.out_rows}) {
    strides->token = std::exchange(strides->head, strides->head * args.queries);
  }
}

void require_copyable(const Call& call, const AttentionArgs& args) {
  constexpr std::string_view kNeed = "must have rows of a multiple of 16 bytes on Hopper";
  require(args.keys > 0, "key", "must not be empty on Hopper");
  require(args.head_dim * byte_width(args.out.dtype) % 16 == 0, "out", kNeed);
  for (const auto& [name, array] : {std::pair{"score_bias", args.bias}, {"mask", args.mask}}) {
    if (!array.query_stride) continue;
    require(array.query_stride * byte_width(array.dtype) % 16 == 0, name, kNeed);
    call.input(name).aligned_data();
  }
}

cudaError_t attend(const Call& call, const AttentionArgs& args) {
  const bool hopper = call.attribute<bool>("hopper");
  if (args.dtype == DType::kF32) {
    return (hopper && !args.full_precision ? hopper::attention_in_tf32 : attention_on_floats)(
        args, call.stream());
  }
  if (!hopper) return attention_on_halves(args, call.stream());
  require_copyable(call, args);
  const auto kernel =
      args.dtype == DType::kBF16 ? hopper::attention<DType::kBF16> : hopper::attention<DType::kF16>;
  return kernel(args, call.output("counter").as<int32_t>(1), call.stream());
}

// `args` has Q, K, V and their sizes.
void finish_and_launch(const Call& call, AttentionArgs args) {
  read_options(call, args);
  args.out = call.simple_sink("out", args.rows(), args.head_dim);
  if (call.has_output("logsumexp")) {
    args.logsumexp = call.output("logsumexp").as<float>(args.rows());
  }
  if (args.rows() == 0) return;
  args.full_precision = call.attribute<bool>("full_precision");
  if (call.attribute<bool>("folds_heads")) fold_heads(args);
  const int64_t key_parts = call.attribute<int64_t>("key_parts");
  if (key_parts == 1) return check_launch(attend(call, args));

  require(key_parts > 1 && key_parts <= kMaxKeyParts && !args.packing.starts &&
              args.rows() * args.head_dim * kMaxKeyParts <= kMaxExtent,
          "key_parts", "must be up to 32, and needs few queries that are not packed");
  for (const auto name : {"parts", "totals"}) call.output(name).aligned_data();
  AttentionArgs parts = args;
  parts.key_parts = key_parts;
  parts.out = {call.output("parts").as<float>(key_parts * args.rows() * args.head_dim)};
  parts.totals =
      reinterpret_cast<float2*>(call.output("totals").as<float>(2 * key_parts * args.rows()));
  parts.logsumexp = nullptr;
  check_launch(attend(call, parts));
  check_launch(join_key_parts(parts, args, call.stream()));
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

// For an array of [batch, tokens, heads, head_dim].
Strides dense_strides(const AttentionArgs& args, int tokens, int64_t heads) {
  const int64_t head = int64_t{args.head_dim} * byte_width(args.dtype);
  return {tokens * heads * head, heads * head, head};
}

AttentionArgs read_separate(const Call& call) {
  const Buffer &query = call.input("query"), &key = call.input("key");
  AttentionArgs args = query_sizes(query, -3);
  args.keys = key.dim(-3);
  args.key_heads = key.dim(-2);
  args.query_strides = dense_strides(args, args.queries, args.heads);
  args.key_strides = dense_strides(args, args.keys, args.key_heads);
  const int64_t key_size = int64_t{args.key_heads} * args.head_dim * args.keys * args.batch;
  args.query = floats(query, args.dtype, query.size());
  args.key = floats(key, args.dtype, key_size);
  args.value = floats(call.input("value"), args.dtype, key_size);
  return args;
}

// Reads Q, K and V in place from a projection's result, [..., length, 3, heads, head_dim].
AttentionArgs read_qkv(const Call& call) {
  const Buffer& qkv = call.input("qkv");
  require(qkv.dim(-3) == 3, "qkv", "must be [..., length, 3, heads, head_dim]");
  AttentionArgs args = query_sizes(qkv, -4);
  args.keys = args.queries;
  args.key_heads = args.heads;
  args.query_strides = args.key_strides = dense_strides(args, args.keys, int64_t{3} * args.heads);
  const int64_t width = args.key_strides.token / 3;
  args.query = floats(qkv, args.dtype, qkv.size());
  args.key = args.query + width;
  args.value = args.key + width;
  return args;
}

}  // namespace

void run_attention(const Call& call) { finish_and_launch(call, read_separate(call)); }

void run_qkv_attention(const Call& call) { finish_and_launch(call, read_qkv(call)); }

void run_attention_backward(const Call& call) {
  const bool joined = call.has_input("qkv");
  AttentionBackwardArgs args{joined ? read_qkv(call) : read_separate(call)};
  read_options(call, args);
  require(byte_width(args.dtype) == 2 && args.head_dim <= kMaxBackwardHeadDim, "query",
          "must hold 16-bit floats, in heads of up to 128");
  require(args.rows() > 0 && args.keys > 0, "query and key", "must not be empty");
  require(!args.bias.data && !args.traced_scale, "the scores", "must have no bias or traced scale");
  const auto like_out = [&](std::string_view name) {
    return floats(call.input(name), args.dtype, args.rows() * args.head_dim);
  };
  const auto gradient = [&](const std::string& name) {
    const Buffer& result = call.output(name + "_gradient");
    return const_cast<char*>(floats(result, args.dtype, call.input(name).size()));
  };
  args.out.data = const_cast<char*>(like_out("out"));
  args.cotangent = like_out("cotangent");
  args.logsumexp = call.input("logsumexp").as<float>(args.rows());
  args.query_gradient = gradient(joined ? "qkv" : "query");
  args.key_gradient = joined ? args.query_gradient + (args.key - args.query) : gradient("key");
  args.value_gradient =
      joined ? args.query_gradient + (args.value - args.query) : gradient("value");
  const Buffer& terms = call.output("terms");
  terms.as<float>(int64_t{2} * args.batch * args.heads * args.padded_queries());
  args.terms = static_cast<float2*>(terms.aligned_data());

  using namespace backward;
  const auto kernel_for = [&]<DType T>(Tag<T>) {
    return call.attribute<bool>("hopper") ? on_wgmma<T> : on_mma<T>;
  };
  const auto kernel =
      args.dtype == DType::kF16 ? kernel_for(Tag<DType::kF16>{}) : kernel_for(Tag<DType::kBF16>{});
  check_launch(kernel(args, call.stream()));
}

void run_projected_attention(const Call& call) {
  const Product product = read_product(call);
  const Buffer& x = call.input("x");
  AttentionArgs args{};
  args.dtype = product.x.dtype == DType::kF16 ? DType::kF16 : DType::kBF16;
  args.batch = x.count_before(-2);
  args.queries = args.keys = x.dim(-2);
  args.head_dim = call.attribute<int64_t>("head_dim");
  require(
      (args.head_dim == 32 || args.head_dim == 64) && product.columns % (3 * kProjectedWidth) == 0,
      "weight", "must have heads of 32 or 64, which fill a multiple of 64 rows");
  args.heads = args.key_heads = product.columns / 3 / args.head_dim;
  read_options(call, args);
  args.out = call.simple_sink("out", args.rows(), args.head_dim);
  require(args.queries <= kProjectedRows && !args.is_pairwise() && !product.real.lengths, "x",
          "must have up to 128 tokens, and no bias or mask that depends on the query");
  require(product.x.dtype != DType::kF8 || product.fast_accumulation, "fast_accumulation",
          "must be set for float8");
  if (args.packing.starts) {
    require(args.packing.sequences.value() == args.batch, "starts", "must be of one matrix");
    args.packing.tokens = call.input("tokens").as<int32_t>(product.rows);
    args.packing.tiles = call.input("tiles").as<int32_t>(args.batch + 2);
  }
  const int cluster = call.attribute<int64_t>("cluster");
  require(cluster > 0, "cluster", "must be positive");
  if (args.rows() == 0) return;
  check_launch(with_input(product, [&](auto tag) {
    return hopper::projected_attention<decltype(tag)::value>(product, args, cluster, call.stream());
  }));
}

}  // namespace jaxkern

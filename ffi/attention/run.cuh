// The unit of attention's work: a run of queries of one head, and the keys that they may see.
#pragma once

#include <algorithm>

#include "attention/visibility.cuh"
#include "common/vector.cuh"

namespace jaxkern {

struct Run {
  int batch;
  int head;
  int key_head;
  int out_batch;  // Counts on through the parts of the keys, or is a packed sequence's first row.
  Span queries;   // These end with the real ones, and so may be empty.
  Span keys;

  __device__ int in_batch(const AttentionArgs& args) const {
    return args.packing.starts ? out_batch : batch;
  }

  // No row from here on is written.
  __device__ int written_end(const AttentionArgs& args) const {
    return args.packing.starts ? queries.end : args.queries;
  }

  // Padding gets those of the last real query.
  __device__ __forceinline__ Span keys_of(const AttentionArgs& args, int query) const {
    return reach(args, batch, min(query, queries.end - 1), keys);
  }

  // Those of a thread's two rows, of the 16 from `first`.
  __device__ __forceinline__ Array<Span, 2> spans(const AttentionArgs& args, int first) const {
    return Array<Span, 2>::of(
        [&](int h) { return keys_of(args, first + threadIdx.x % 32 / 4 + 8 * h); });
  }

  // The keys that any of some of its queries may see.
  __device__ __forceinline__ Span keys_of(const AttentionArgs& args, Span some) const {
    if (some.first >= queries.end) return {};
    const Span seen{keys_of(args, some.first).first, keys_of(args, some.end - 1).end};
    return seen.first < seen.end ? seen : Span{};
  }
};

// Numbers the runs. Neighbours share K and V through L2.
//
// When causal, the last queries see the most keys. They start first, for a whole group of heads, so
// that short runs fill the gaps at the end.
class Runs {
 public:
  Runs() = default;

  Runs(const AttentionArgs& args, int queries)
      : queries_(queries),
        each_(ceil_div(args.queries, queries)),
        count_(each_ * args.heads * args.batch * args.key_parts),
        part_keys_(ceil_div(args.keys, args.key_parts * kPartStep) * kPartStep),
        heads_(args.heads),
        batch_(args.batch),
        sharers_(args.heads / args.key_heads) {
    const int64_t head_bytes = int64_t{2} * args.keys * args.head_dim * byte_width(args.dtype);
    int group = std::min<int64_t>(kGroupBytes / (head_bytes + 1), kGroupRuns / each_);
    if (!args.is_causal() || group == 0) group = 1;
    while (count_ / each_ % group) --group;
    group_ = group;
    per_group_ = group * each_;
  }

  __host__ __device__ int count() const { return count_; }

  __device__ __forceinline__ Run at(const AttentionArgs& args, int number) const {
    const int group = per_group_.divide(number), within = number - group * per_group_.value();
    const int from_end = group_.divide(within), head = (group - from_end) * group_.value() + within;
    Run run;
    run.out_batch = heads_.divide(head);
    run.head = head - run.out_batch * args.heads;
    run.key_head = sharers_.divide(run.head);
    const int part = batch_.divide(run.out_batch);
    run.batch = run.out_batch - part * args.batch;
    if (args.packing.starts) run.out_batch = packed_start(args, run.batch);

    const int first = (each_ - 1 - from_end) * queries_;
    const int real_queries = real_count(args.query_lengths, run.batch, args.queries);
    const int real_keys = real_count(args.key_lengths, run.batch, args.keys);
    run.queries = {first, min(first + queries_, real_queries)};
    run.keys = {part * part_keys_, min((part + 1) * part_keys_, real_keys)};
    run.keys = run.keys_of(args, run.queries);
    return run;
  }

 private:
  static constexpr int kPartStep = 128;         // The largest tile of keys.
  static constexpr int kGroupBytes = 20 << 20;  // What stays in L2.
  static constexpr int kGroupRuns = 512;

  int queries_;
  int each_;  // Of a head.
  int count_;
  int part_keys_;
  Divisor heads_;
  Divisor batch_;
  Divisor sharers_;  // The heads with the same K and V.
  Divisor group_;
  Divisor per_group_;
};

}  // namespace jaxkern

// A warpgroup of the Hopper kernel, which takes a slab of each run from its queries to its result.
//
// It starts the product with one tile's values together with that with the next tile's keys. Its
// softmax then runs under the products of the other warpgroups.
#pragma once

#include "attention/hopper/pipeline.cuh"

namespace jaxkern::hopper {

template <class Shape>
class Consumer {
 public:
  __device__ Consumer(const Pipeline<Shape>& pipe, int warp)
      : pipe_(pipe),
        args_(pipe.params.args),
        group_(warp / 4),
        below_(warp % 4 * 16),
        scale_(softmax_scale(args_) * (Shape::kPairwise ? 1.f : kLog2E)),
        writer_(args_.out, pipe.shared.staging[warp]) {}

  __device__ __forceinline__ void work() {
    if (group_ == 1) pass_turn();
#pragma unroll 1
    for (;; ++count_) {
      const RunTicket<Shape>& ticket = pipe_.wait_ticket(count_);
      const int first_key = uniform(ticket.first_key);
      const Share share = uniform(ticket.shares[group_]);
      const Run run = uniform(ticket.run);
      const auto& query_tile = pipe_.queries(uniform(ticket.first_slab) + share.slab);
      if (first_key == ticket.kEnd) break;

      const int query = run.queries.first + share.slab * kSlab + below_;
      Mean mean(Shape::kPairwise ? kLog2E : Shape::kTerms == Terms::kNone ? scale_ : 1.f);
      pass_over(share.before);
      if (share.tiles) {
        attend(run, share, query_tile, query, first_key + share.before * kKeys, mean);
      } else {
        pipe_.tickets.wait_full(count_), pipe_.tickets.release(count_);
        mean.clear();
      }
      if (share.slab < pipe_.params.slabs && query < run.written_end(args_))
        write(run, query, mean);
      pass_over(share.after);
    }
    if (group_ == 0) take_turn();  // No barrier is left half arrived.
    writer_.drain();
  }

 private:
  static constexpr int kKeys = Shape::kKeys;
  static constexpr bool kNarrow = Shape::kNarrow;
  static constexpr bool kHoldsTerms =
      Shape::kTerms == Terms::kOfKeys || Shape::kTerms == Terms::kBias;
  using Mean = Average<Shape::kDType, kKeys, Shape::kDim>;
  using HeldTerms =
      std::conditional_t<Shape::kTerms == Terms::kBias, HalfBias<kKeys / 8>, Scores<kKeys / 8>>;
  using Turn = cutlass::arch::NamedBarrier;

  __device__ void take_turn() const {
    if (!kNarrow) Turn::sync(2 * kWarpgroup, group_);
  }
  __device__ void pass_turn() const {
    if (!kNarrow) Turn::arrive(2 * kWarpgroup, group_ ^ 1);
  }

  // For narrow heads, the clerks' word stands for the queries, the keys and the values too.
  __device__ void wait_for_keys() const {
    kNarrow ? pipe_.values.wait_ready(n_) : pipe_.keys.wait_full(n_);
  }
  __device__ void wait_for_terms() const {
    if (!kNarrow) pipe_.values.wait_ready(n_);
  }
  __device__ void wait_for_values() const {
    if (!kNarrow) pipe_.values.wait_full(n_);
  }
  __device__ void release_keys() const {
    if (!kNarrow) pipe_.keys.release(n_);
  }

  __device__ __forceinline__ void pass_over(int tiles) {
#pragma unroll 1
    for (; tiles > 0; --tiles, ++n_) {
      take_turn(), pass_turn();
      wait_for_keys(), release_keys();
      if (Shape::kPairwise) pipe_.pairs.wait_full(n_), pipe_.pairs.release(n_);
      wait_for_terms(), wait_for_values(), pipe_.values.release(n_);
    }
  }

  // `query` is the first of this warp.
  __device__ __forceinline__ void attend(const Run& run, const Share& share,
                                         const typename Shape::QueryTile& query_tile, int query,
                                         int key, Mean& mean) {
    Scores<kKeys / 8> scores;
    HeldTerms terms;
    typename Mean::Weights weights;
    const auto start_scores = [&] {
      using Queries = typename Shape::QueryTile;
      const uint64_t queries = query_tile.operand();
      const uint64_t keys = pipe_.keys[n_]->operand();
#pragma unroll
      for (int step = 0; step < Shape::kDim / 16; ++step) {
        multiply<CuteElement<Shape::kDType>>(scores, step > 0, Shape::KeyTile::across(keys, step),
                                             Queries::across(queries, step));
      }
      cute::warpgroup_commit_batch();
    };
    const auto start_sums = [&] { mean.start(weights, *pipe_.values[n_ - 1], &pipe_.shared.ones); };

    if (!kNarrow) pipe_.tickets.wait_full(count_);
    wait_for_keys(), take_turn();
    cute::warpgroup_arrive();
    start_scores();
    pass_turn();
    mean.clear();
    const int ahead = run.queries.end - query - threadIdx.x % 32 / 4;
    const auto spans = run.spans(args_, query);
    read_terms(terms, share.slab);
    cute::warpgroup_wait<0>();
    pin(scores);

#pragma unroll 1
    for (int tile = 0;;) {
      release_keys();
      if (!kNarrow && tile == share.tiles - 1) pipe_.tickets.release(count_);
      if constexpr (Shape::kTerms == Terms::kAny) add_any_terms(scores, share.slab);
      // Up to the first plain tile, some row may not have seen a key yet.
      const bool settled = tile > share.plain.first;
      bool weighed = false;
      if (kHoldsTerms && settled && tile < share.plain.end) {
        // The compiler must leave this in the branch, where it runs between the exponentials.
        add_terms(scores, terms, opaque(scale_));
        weighed = mean.try_weigh(scores, weights, ahead);
      } else {
        add_terms(scores, terms, scale_);
        if (tile < share.plain.first || tile >= share.plain.end)
          hide(scores, spans, key + tile * kKeys);
        if (!kHoldsTerms && settled) weighed = mean.try_weigh(scores, weights, ahead);
      }
      if (!weighed) mean.weigh(scores, weights, tile == 0);
      wait_for_values();
      ++n_;
      if (++tile == share.tiles) break;

      wait_for_keys();
      take_turn();
      start_sums();
      start_scores();
      pass_turn();
      if (!kNarrow) {
        cute::warpgroup_wait<1>();  // The short ring needs its slot back soon.
        pipe_.values.release(n_ - 1);
      }
      read_terms(terms, share.slab);
      cute::warpgroup_wait<0>();
      pin(scores), pin(mean.sums);
      if (kNarrow) pipe_.values.release(n_ - 1);
    }
    start_sums();
    if (kNarrow) pipe_.tickets.release(count_);
    cute::warpgroup_wait<0>();
    pin(mean.sums);
    pipe_.values.release(n_ - 1);
  }

  __device__ const KeyTerms<kKeys>& key_terms() const {
    return pipe_.shared.terms[pipe_.values.slot(n_)];
  }
  __device__ uint8_t* pairs(int slab) const {
    return pipe_.pairs[n_] + slab * pipe_.params.pair_bytes;
  }

  __device__ void release_pairs() const {
    cutlass::arch::fence_view_async_shared();  // The next copy must not overtake the reads.
    pipe_.pairs.release(n_);
  }

  // Runs while the warp would otherwise wait for its products.
  __device__ __forceinline__ void read_terms(HeldTerms& terms, int slab) const {
    wait_for_terms();
    if (Shape::kPairwise) pipe_.pairs.wait_full(n_);
    if constexpr (Shape::kTerms == Terms::kOfKeys) {
      key_terms().each([&](int n, int i, float term) { terms[n][i] = term; });
    } else if constexpr (Shape::kTerms == Terms::kBias) {
      terms.read(pairs(slab), below_);
      release_pairs();
    }
  }

  // These take too many registers to be read beforehand.
  __device__ __forceinline__ void add_any_terms(Scores<kKeys / 8>& scores, int slab) const {
    const AttentionParams& params = pipe_.params;
    if (params.mask_offset) {
      read_bias<kKeys / 8>(args_.bias.dtype, pairs(slab), below_, [&](int n, int i, float bias) {
        scores[n][i] = scores[n][i] * scale_ + bias;
      });
    } else {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] *= scale_;
    }
    if (params.has_key_terms)
      key_terms().each([&](int n, int i, float term) { scores[n][i] += term; });
    if (params.mask_offset < params.pair_bytes)
      apply_mask(scores, pairs(slab) + params.mask_offset, below_);
    release_pairs();
  }

  __device__ __forceinline__ static void add_terms(Scores<kKeys / 8>& scores,
                                                   const HeldTerms& terms, float scale) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      float& score = scores[i / 4][i % 4];
      if constexpr (Shape::kTerms == Terms::kBias) {
        score = score * scale + terms.template at<Shape::kDType>(i / 4, i % 4);
      } else if constexpr (Shape::kTerms == Terms::kOfKeys) {
        score = score * scale + terms[i / 4][i % 4];
      }
    }
  }

  __device__ __forceinline__ void write(const Run& run, int first, const Mean& mean) {
    const int query = first + threadIdx.x % 32 / 4;
    const auto totals = Array<float, 2>::of([&](int h) {
      const float total = mean.total(h);
      return query + 8 * h < run.queries.end ? total : 0.f;
    });
    const auto place = args_.packing.starts
                           ? writer_.ragged(first, run.out_batch, run.queries.end, args_.queries)
                           : typename Shape::Writer::Place{first, run.out_batch};
    writer_.write(mean.sums, totals, pipe_.params.out, place, run.head);
    if (!args_.logsumexp && !args_.totals) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (threadIdx.x % 4 || query + 8 * h >= run.written_end(args_)) continue;
      write_total(args_, args_.out_rows.at(run.out_batch, query + 8 * h, run.head), mean.origin(h),
                  totals[h]);
    }
    __syncwarp();  // Without it, the compiler takes the whole loop for divergent.
  }

  const Pipeline<Shape>& pipe_;
  const AttentionArgs& args_;
  const int group_;
  const int below_;  // The first row of this warp in its slab.
  const float scale_;
  typename Shape::Writer writer_;
  unsigned count_ = 0;  // The runs so far.
  unsigned n_ = 0;      // The tiles of keys.
};

}  // namespace jaxkern::hopper

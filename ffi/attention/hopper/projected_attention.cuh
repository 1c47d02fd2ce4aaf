// The projection to Q, K and V with attention as its output stage, so that they never reach memory.
//
// A tile of the matmul is as many whole sequences as fit in 128 rows, by 64 columns each of Q, K
// and V: one head of 64, or two of 32. Q stays in registers, and K and V pass through shared
// memory. One warpgroup attends while the other multiplies.
#pragma once

#include "attention/hopper/average.cuh"
#include "attention/hopper/output.cuh"
#include "attention/hopper/terms.cuh"
#include "linear/hopper/launch.cuh"

namespace jaxkern::hopper {

// Where the tiles start: as their packing lists them, or else `step` rows apart. A tile ends where
// the next starts.
struct WholeSequences {
  const int32_t* list;
  int most;  // That a list can hold, or else that there are.
  int step;
  int rows;

  __device__ int count() const { return list ? min(max(list[0], 0), most) : most; }

  __device__ int first_row(int number) const {
    return min(list ? max(list[1 + min(number, most)], 0) : number * step, rows);
  }
};

template <DType T, int kDim>
class AttendedOutput {
  static constexpr int kRows = kProjectedRows, kWidth = kProjectedWidth, kHeads = kWidth / kDim;
  using Values = Fragment<kRows / kSlab, 3 * kWidth>;
  using Mean = Average<T, kRows, kDim>;
  using HeadTile = typename Mean::Values;
  using Writer = HeadWriter<kDim, 2048>;

  struct Queries {
    LeftOperand<kDim> of[kHeads][Values::kSlabs];
  };

 public:
  static constexpr bool kHoldsRows = false;
  static constexpr bool kReadsTiles = true;

  struct Params {
    CUtensorMap map;
    AttentionArgs args;
    Divisor length;
    WholeSequences tiles;
  };

  // For each row of a tile: the rows that it sees, and its term as a key.
  struct Notes {
    uchar2 spans[kRows];
    float terms[kHeads][kRows];
    int height;
  };

  struct Keys {
    HeadTile keys[kHeads];
    HeadTile values[kHeads];
  };

  struct Shared {
    Keys keys[2];  // Of each warpgroup.
    KeyTerms<kRows> terms[2][kHeads];
    Ones<T> ones;
    typename Writer::Memory staging[kConsumerWarps];
  };

  static int row_step(const AttentionArgs& args) {
    return args.packing.starts ? 1 : kRows / args.queries * args.queries;
  }

  static cudaError_t describe(Params& params, const Product& product, const AttentionArgs& args,
                              int cluster) {
    if (cluster > 2) return cudaErrorInvalidConfiguration;
    const int step = row_step(args);
    params.args = args, params.length = args.queries;
    params.tiles = {args.packing.tiles,
                    args.packing.tiles ? args.batch : ceil_div(product.rows, step), step,
                    product.rows};
    return Writer::describe_ragged(params.map, args, kRows);
  }

  __device__ static void set_up(const Params& params, Shared&, int warp) {
    if (warp == 0) cute::prefetch_tma_descriptor(&params.map);
  }

  __device__ static void prefetch(const Product&, const Params&) {}

  template <int>
  __device__ static const WholeSequences& stretches(const Product&, const Params& params) {
    return params.tiles;
  }

  template <class Tile>
  __device__ __forceinline__ static void take_notes(const Params& params, Notes& notes,
                                                    const Tile& tile, int clerk) {
    const AttentionArgs& args = params.args;
    const int top = tile.row;
    const int height = min(max(params.tiles.first_row(tile.number + 1) - top, 0), kRows);
    if (clerk == 0) notes.height = height;
#pragma unroll 1
    for (int row = clerk; row < kRows; row += kClerks) {
      uchar2 seen{};
      if (row < height) {
        const bool packed = args.packing.starts;
        const unsigned source = packed ? args.packing.tokens[top + row] : top + row;
        const int batch = params.length.divide(min(source, params.tiles.rows - 1u));
        const int start = (packed ? packed_start(args, batch) : batch * args.queries) - top;
        const int token = row - start;
#pragma unroll 1
        for (int h = 0; h < kHeads; ++h) {
          notes.terms[h][row] = to_base2(key_term(args, batch, first_head(tile.column) + h, token));
        }
        const int real = real_count(args.key_lengths, batch, args.keys);
        const Span span = token < real ? reach(args, batch, token, {0, real}) : Span{};
        if (span.first < span.end) seen = make_uchar2(start + span.first, start + span.end);
      }
      notes.spans[row] = seen;
    }
  }

  __device__ AttendedOutput(const Product&, const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        consumer_(warp / 4),
        below_(warp % 4 * 16),
        scale_(softmax_scale(params.args) * kLog2E),
        writer_(params.args.out, shared.staging[warp]) {
    if (consumer_ == 0) shared.ones.fill();  // Before it first passes the turn.
  }

  __device__ void prepare(int row, int column) {}

  template <class Sums>
  __device__ __forceinline__ Queries take(const Sums& sums, int row, int column) {
    auto& place = shared_.keys[consumer_];
    FiniteCheck<T> checks[kHeads];
    Queries queries;
    // A few columns at a time, and Q last, since the sums leave hardly a register free.
    sums.with_scales([&](auto scale) {
#pragma unroll
      for (int first = Values::kColumns - 16; first >= 0; first -= 16) {
        auto values = sums.template unscaled<16>(first);
        scale(values, first);
        const int third = first / kWidth, head = first % kWidth / kDim, step = first % kDim / 16;
#pragma unroll
        for (int slab = 0; slab < Values::kSlabs; ++slab) {
          const auto words = Array<uint32_t, 4>::of([&](int w) {
            return encode_pair<T>(values.at[slab][2 * w], values.at[slab][2 * w + 1]);
          });
          if (third == 0) {
            memcpy(queries.of[head][slab][step], &words, sizeof(words));
          } else {
            store(third == 1 ? place.keys[head] : place.values[head], slab, step, words);
          }
          if (third == 2) checks[head].add(uint4{words[0], words[1], words[2], words[3]});
        }
      }
      pin(queries.of);
    });
    const Notes& notes = sums.ticket.notes;
    own_span_ = notes.spans[own_row()].x | notes.spans[own_row()].y << 8 | notes.height << 16;

    // See kPoison. Here it also stands for padding, and for the rows of the next tile.
    __syncwarp();
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const bool poisoned = __any_sync(~0u, checks[h].fails()) &&
                            place.values[h].template clear_if_poison<T>(own_row());
      shared_.terms[consumer_][h].set(own_row(), poisoned ? kPoison : notes.terms[h][own_row()]);
    }
    cutlass::arch::fence_view_async_shared();
    return queries;
  }

  __device__ __forceinline__ void finish(Queries& queries, int row, int column) {
    NamedBarrier::sync(kWarpgroup, kOwn + consumer_);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      attend(queries, h, [&](const Mean& mean, int slab) {
        const int first = slab * kSlab + below_, height = uniform(opaque(own_span_)) >> 16;
        if (first >= height) return;
        writer_.write(mean.sums, {mean.total(0), mean.total(1)}, params_.map,
                      writer_.ragged(first, row - below_, height, kRows), first_head(column) + h);
      });
    }
  }

  __device__ void drain() const { writer_.drain(); }

 private:
  static constexpr int kSteps = kDim / 16;  // Of a head.

  __device__ static int first_head(unsigned column) { return column / Values::kColumns * kHeads; }

  // Each of a row's four lanes looks after one of their four rows as a key.
  __device__ int own_row() const {
    const unsigned lane = opaque(threadIdx.x) % 32;
    return below_ + lane % 4 / 2 * kSlab + lane % 2 * 8 + lane / 4;
  }

  __device__ __forceinline__ void store(HeadTile& tile, int slab, int step,
                                        const Array<uint32_t, 4>& words) const {
    const unsigned lane = threadIdx.x % 32;
    cute::SM90_U32x4_STSM_N::copy(
        words[0], words[1], words[2], words[3],
        tile.template at<cute::uint128_t>(slab * kSlab + below_ + lane % 16,
                                          step * 32 + lane / 16 * 16));
  }

  // Each slab's softmax runs under a product of the other. Calls `done(mean, slab)` for both.
  template <class Done>
  __device__ __forceinline__ void attend(Queries& queries, int head, Done done) {
    const auto& place = shared_.keys[consumer_];
    Scores<kRows / 8> scores[2];
    typename Mean::Weights weights[2];
    Mean means[] = {Mean(1.f), Mean(1.f)};
    const auto start_scores = [&](int slab) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t* q = queries.of[head][slab][step];
        multiply<CuteElement<T>>(scores[slab], step > 0,
                                 HeadTile::across(place.keys[head].operand(), step), q[0], q[1],
                                 q[2], q[3]);
      }
      cute::warpgroup_commit_batch();
    };
    const auto weigh = [&](int slab) {
      pin(scores[slab]);
      shared_.terms[consumer_][head].each([&](int n, int i, float term) {
        scores[slab][n][i] = scores[slab][n][i] * scale_ + term;
      });
      if (__any_sync(~0u, own_span_ % 65536 != kRows << 8)) {
        hide(scores[slab], Array<Span, 2>::of([&](int h) {
               const int span = __shfl_sync(~0u, own_span_, 2 * slab + h, 4);
               return Span{span % 256, span / 256 % 256};
             }),
             0);
      }
      means[slab].weigh(scores[slab], weights[slab], true);
      means[slab].start(weights[slab], place.values[head], &shared_.ones, false);
    };

    start_scores(0), start_scores(1);
    cute::warpgroup_wait<1>();
    weigh(0);
    cute::warpgroup_wait<1>();
    weigh(1);
    cute::warpgroup_wait<1>();
    pin(means[0].sums);
    done(means[0], 0);
    cute::warpgroup_wait<0>();
    pin(means[1].sums);
    done(means[1], 1);
  }

  const Params& params_;
  Shared& shared_;
  const int consumer_;
  const int below_;
  const float scale_;
  Writer writer_;
  unsigned own_span_;  // A byte each for its first row and its end, and for the tile's height.
};

template <DType kInput>
cudaError_t projected_attention(const Product& product, const AttentionArgs& args, int cluster,
                                Stream stream) {
  const auto launch_for = [&]<int kDim>() {
    using Output = AttendedOutput<kInput == DType::kF16 ? kInput : DType::kBF16, kDim>;
    return launch<MainLoop<kInput, kProjectedRows, 3 * kProjectedWidth, false, 3>, Output>(
        product, args, cluster, stream, Output::row_step(args));
  };
  return args.head_dim == 32 ? launch_for.template operator()<32>()
                             : launch_for.template operator()<64>();
}

}  // namespace jaxkern::hopper

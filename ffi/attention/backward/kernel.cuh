// Attention's backward pass, in two launches that each find the weights again. Neither needs
// atomics, so the results are the same on every run.
//
// A block owns rows of two matrices, and walks over tiles of the other two. With the weights P, the
// cotangent C and D = P * (C V^T - the row sums of C * out):
//
//   the first launch owns Q and C, and sums D K;
//   the second owns K and V, and sums D^T Q and P^T C.
#pragma once

#include "attention/backward/backward.h"
#include "attention/blocks.cuh"
#include "attention/softmax.cuh"

namespace jaxkern::backward {

// `Math` has the products and the layout of a matrix in shared memory. Each of four warps owns 16
// rows; on an H100, blocks of eight are up to 12% slower. kBlocks blocks share a multiprocessor's
// registers.
template <class MathPolicy, int kTileRows, int kBlocksEach>
struct Shape {
  using Math = MathPolicy;
  static constexpr int kThreads = 128;
  static constexpr int kOwn = 64;
  static constexpr int kTile = kTileRows;
  static constexpr int kBlocks = kBlocksEach;

  struct Shared {
    typename Math::template Matrix<kOwn> own[2];
    typename Math::template Matrix<kTile> tiles[2][2];
    // For each query: what its scores in base 2 are shifted by, and its row sum of C * out.
    alignas(16) float2 terms[2][kTile];
  };
};

template <class Shape, bool kOwnsKeys>
class Block {
  using Math = typename Shape::Math;
  using Sums = float[Math::kDim / 8][4];
  using TileScores = Scores<Shape::kTile / 8>;
  static constexpr DType T = Math::kDType;
  static constexpr int kChunks = Math::kDim / kVector;

 public:
  __device__ Block(const AttentionBackwardArgs& args, typename Shape::Shared& shared)
      : args_(args), shared_(shared) {
    const int runs = ceil_div(kOwnsKeys ? args.keys : args.queries, Shape::kOwn);
    const int heads = kOwnsKeys ? args.key_heads : args.heads;
    const int run = blockIdx.x % runs;  // When causal, the longest start first.
    first_ = (kOwnsKeys ? run : runs - 1 - run) * Shape::kOwn;
    head_ = blockIdx.x / runs % heads;
    batch_ = blockIdx.x / runs / heads;
    start_ = args.packing.starts ? packed_start(args, batch_) : batch_;
    queries_ = real_count(args.query_lengths, batch_, args.queries);
    keys_ = real_count(args.key_lengths, batch_, args.keys);
  }

  __device__ __forceinline__ void run() {
    const int sharers = args_.heads / args_.key_heads;
    const Span seen = others();
    // Tiles count on through the heads of queries that share a block's keys.
    int head = kOwnsKeys ? head_ * sharers : head_ / sharers, other = seen.first;
    const int last_head = kOwnsKeys ? head + sharers - 1 : head;
    bool goes_on = other < seen.end;
    if (goes_on) {
      start_pair<kOwnsKeys>(shared_.own, head_, first_);
      start_tile(0, head, other);
    }
    Array<float2, 2> own_terms;
    if constexpr (!kOwnsKeys) own_terms = find_terms();

    Sums sums = {}, value_sums = {};
#pragma unroll 1
    for (int slot = 0; goes_on; slot ^= 1) {
      cute::cp_async_wait<0>();
      Math::publish();
      __syncthreads();
      const int tile_head = head, tile_first = other;
      other += Shape::kTile;
      if (other >= seen.end) other = seen.first, ++head;
      goes_on = head <= last_head;

      const auto& tiles = shared_.tiles[slot];
      TileScores weights, pulls;
      Math::start_scores(weights, shared_.own[0], tiles[0]);
      Math::start_scores(pulls, shared_.own[1], tiles[1]);
      if (goes_on) start_tile(slot ^ 1, head, other);
      const auto terms = [&](int n, int i) {
        return kOwnsKeys ? shared_.terms[slot][column(n, i)] : own_terms[i / 2];
      };
      const float unit = args_.scale * kLog2E;
      Math::template wait<1>(weights);
      each([&](int n, int i) { weights[n][i] = fmaf(weights[n][i], unit, terms(n, i).x); });
      hide(weights, kOwnsKeys ? tile_head : head_, tile_first);
      each([&](int n, int i) { weights[n][i] = opaque(fast_exp2(weights[n][i])); });
      Math::template wait<0>(pulls);
      each([&](int n, int i) { pulls[n][i] = weights[n][i] * (pulls[n][i] - terms(n, i).y); });
      if constexpr (kOwnsKeys) {
        Math::add(Term{sums, pulls, tiles[0]}, Term{value_sums, weights, tiles[1]});
      } else {
        Math::add(Term{sums, pulls, tiles[0]});
      }
    }

    __syncthreads();
    write(kOwnsKeys ? args_.key_gradient : args_.query_gradient, sums, args_.scale, shared_.own[0]);
    if constexpr (kOwnsKeys) write(args_.value_gradient, value_sums, 1.f, shared_.own[1]);
  }

 private:
  // sums += left * (rows of right)
  struct Term {
    Sums& sums;
    const TileScores& left;
    const typename Math::template Matrix<Shape::kTile>& right;
  };

  // Where value i of a thread's scores[n] lies.
  __device__ static int row(int i) {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 * 8;
  }
  __device__ static int column(int n, int i) { return 8 * n + threadIdx.x % 4 * 2 + i % 2; }

  template <class F>
  __device__ __forceinline__ static void each(F f) {
#pragma unroll
    for (int i = 0; i < Shape::kTile / 2; ++i) f(i / 4, i % 4);
  }

  __device__ int own_end() const { return kOwnsKeys ? keys_ : queries_; }

  // The tokens that the block's own meet, from the start of a tile.
  __device__ Span others() const {
    const int last = min(first_ + Shape::kOwn, own_end()) - 1;
    if (last < first_) return {};
    const int before = kOwnsKeys ? args_.window_right : args_.window_left;
    const int after = kOwnsKeys ? args_.window_left : args_.window_right;
    const int end = min(last + after, (kOwnsKeys ? queries_ : keys_) - 1) + 1;
    Span met{max(first_ - before, 0), end};
    if (args_.segments) met = met.within({segment(first_).first, segment(last).end});
    return met.first < met.end ? Span{met.first / Shape::kTile * Shape::kTile, met.end} : Span{};
  }

  __device__ Span segment(int token) const {
    const int64_t index = int64_t{batch_} * args_.queries + min(token, args_.queries - 1);
    return {__ldg(args_.segments + 2 * index), __ldg(args_.segments + 2 * index + 1)};
  }

  __device__ int64_t out_byte(int query, int head) const {
    return args_.out_rows.at(start_, query, head) * args_.head_dim * byte_width(T);
  }

  __device__ float2* terms_of(int head) const {
    return args_.terms + (int64_t{batch_} * args_.heads + head) * args_.padded_queries();
  }

  // K and V, or Q and C. They are zero beyond the real tokens and beyond head_dim.
  template <bool kKeys, class Matrix>
  __device__ __forceinline__ void start_pair(Matrix (&pair)[2], int head, int first) const {
    const int bytes = args_.head_dim * byte_width(T);
    const auto start = [&](Matrix& matrix, const char* data, int64_t stride) {
      start_rows<Shape::kThreads, Matrix::kRows, kChunks>(
          {data, stride, bytes, kKeys ? keys_ : queries_}, first, [&](int row, int chunk) -> auto& {
            return matrix.template at<cute::uint128_t>(row, 16 * chunk);
          });
    };
    const Strides& strides = kKeys ? args_.key_strides : args_.query_strides;
    const int64_t offset = strides.at(start_, 0, head);
    start(pair[0], (kKeys ? args_.key : args_.query) + offset, strides.token);
    if (kKeys) return start(pair[1], args_.value + offset, strides.token);
    start(pair[1], args_.cotangent + out_byte(0, head), args_.out_rows.token * bytes);
  }

  __device__ __forceinline__ void start_tile(int slot, int head, int first) const {
    start_pair<!kOwnsKeys>(shared_.tiles[slot], head, first);
    if (kOwnsKeys && threadIdx.x < Shape::kTile / 2) {
      using Two = cute::uint128_t;
      cute::SM80_CP_ASYNC_CACHEGLOBAL<Two>::copy(
          reinterpret_cast<const Two*>(terms_of(head) + first)[threadIdx.x],
          reinterpret_cast<Two*>(shared_.terms[slot])[threadIdx.x]);
    }
    cute::cp_async_fence();
  }

  // Those of a thread's two queries, which it also leaves for the second launch.
  __device__ __forceinline__ Array<float2, 2> find_terms() const {
    const auto terms = Array<float2, 2>::of([&](int h) {
      const int query = first_ + row(2 * h);
      const bool real = query < queries_;
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < kChunks / 4; ++i) {
        const int chunk = 4 * i + threadIdx.x % 4;
        Packed out{}, cotangent{};
        if (real && chunk * kVector < args_.head_dim) {
          const int64_t byte = out_byte(query, head_) + 16 * chunk;
          load<T>(out, static_cast<const char*>(args_.out.data) + byte);
          load<T>(cotangent, args_.cotangent + byte);
        }
        for (const float product : (decode<T>(out) * decode<T>(cotangent)).at) sum += product;
      }
      const float total =
          real ? args_.logsumexp[args_.out_rows.at(start_, query, head_)] : -INFINITY;
      return float2{total == -INFINITY ? total : total * -kLog2E, sum};
    });
    return Array<float2, 2>::of([&](int h) {
      const float2 whole{terms[h].x, row_sum(terms[h].y)};
      const int query = first_ + row(2 * h);
      if (threadIdx.x % 4 == 0 && query < args_.padded_queries()) terms_of(head_)[query] = whole;
      return whole;
    });
  }

  // A padded query needs nothing here, since its shift is -inf.
  __device__ __forceinline__ void hide(TileScores& scores, int head, int other) const {
    const Span own{first_, first_ + Shape::kOwn}, theirs{other, other + Shape::kTile};
    const Span queries = kOwnsKeys ? theirs : own, keys = kOwnsKeys ? own : theirs;
    const ScoreArray& mask = args_.mask;
    const auto hide_unless = [&](auto is_seen) {
      each([&](int n, int i) {
        const int mine = first_ + row(i), met = other + column(n, i);
        if (!(kOwnsKeys ? is_seen(met, mine) : is_seen(mine, met))) scores[n][i] = -INFINITY;
      });
    };
    if (keys.end > keys_ || keys.end - 1 - queries.first > args_.window_right ||
        queries.end - 1 - keys.first > args_.window_left) {
      hide_unless([&](int query, int key) {
        return key < keys_ && key - query <= args_.window_right && query - key <= args_.window_left;
      });
    }
    if (args_.segments) {
      const Span spans[] = {segment(first_ + row(0)), segment(first_ + row(2))};
      each([&](int n, int i) {
        const int met = other + column(n, i);
        if (met < spans[i / 2].first || met >= spans[i / 2].end) scores[n][i] = -INFINITY;
      });
    }
    if (!mask.data) return;
    const uint8_t* bytes = static_cast<const uint8_t*>(mask.data) + row_start(mask, batch_, head);
    hide_unless([&](int query, int key) {
      return __ldg(bytes + min(query, queries_ - 1) * mask.query_stride +
                   min(key, keys_ - 1) * mask.key_stride);
    });
  }

  // A warp regroups its rows into vectors in its part of `staging`.
  template <class Matrix>
  __device__ __forceinline__ void write(char* gradient, const Sums& sums, float factor,
                                        Matrix& staging) const {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int n = i / 2, value = i % 2 * 2;
      const uint32_t pair = encode_pair<T>(sums[n][value] * factor, sums[n][value + 1] * factor);
      staging.template at<uint32_t>(row(value), 2 * column(n, 0)) =
          first_ + row(value) < own_end() ? pair : 0;
    }
    __syncwarp();
    const Strides& strides = kOwnsKeys ? args_.key_strides : args_.query_strides;
    const int end = args_.packing.starts ? own_end() : kOwnsKeys ? args_.keys : args_.queries;
#pragma unroll
    for (int i = 0; i < kChunks / 2; ++i) {
      const int piece = 32 * i + threadIdx.x % 32, chunk = piece % kChunks;
      const int mine = threadIdx.x / 32 * 16 + piece / kChunks;
      if (first_ + mine >= end || chunk * kVector >= args_.head_dim) continue;
      reinterpret_cast<uint4*>(gradient + strides.at(start_, first_ + mine, head_))[chunk] =
          staging.template at<uint4>(mine, 16 * chunk);
    }
  }

  const AttentionBackwardArgs& args_;
  typename Shape::Shared& shared_;
  int batch_;
  int start_;    // The same, or a packed sequence's first row.
  int head_;     // Of the block's own rows,
  int first_;    // and the first of them.
  int queries_;  // The real ones.
  int keys_;
};

template <class Shape, bool kOwnsKeys>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    backward_kernel(const __grid_constant__ AttentionBackwardArgs args, Overlap overlap) {
  extern __shared__ __align__(1024) char memory[];
  overlap.wait_and_admit_next();
  Block<Shape, kOwnsKeys>(args, *reinterpret_cast<typename Shape::Shared*>(memory)).run();
}

template <class Shape, bool kOwnsKeys>
cudaError_t launch_pass(const AttentionBackwardArgs& args, Stream stream) {
  constexpr int kBytes = sizeof(typename Shape::Shared);
  static_assert(kBytes <= Shape::Math::kMostShared);
  const int64_t runs = ceil_div(kOwnsKeys ? args.keys : args.queries, Shape::kOwn);
  const int64_t blocks = runs * args.batch * (kOwnsKeys ? args.key_heads : args.heads);
  return launch_on_line(backward_kernel<Shape, kOwnsKeys>, blocks,
                        {.block = Shape::kThreads, .shared_bytes = kBytes}, stream, args);
}

template <class Shape>
cudaError_t launch(const AttentionBackwardArgs& args, Stream stream) {
  return first_error(
      {launch_pass<Shape, false>(args, stream), launch_pass<Shape, true>(args, stream)});
}

}  // namespace jaxkern::backward

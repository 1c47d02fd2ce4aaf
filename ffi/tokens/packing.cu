// Lays the real tokens of a batch out as one matrix, in three steps: count, order and place.
#include <bit>

#include "tokens/scan.cuh"
#include "tokens/tokens.h"

namespace jaxkern {
namespace {

constexpr int kAtOnce = 4;                // The tokens that a thread loads together.
constexpr int kEach = kPackedGroup / 32;  // The sequences that a lane puts in order.

// Each sequence has a team, which is a part of a warp or a whole block. A block stays in one group.
struct Params : PackArgs {
  int team_bits;   // The logarithm of a team's size.
  Divisor blocks;  // Of a matrix.
  Divisor groups;  // Likewise.
};

class Sequence {
 public:
  const int matrix;
  const int number;  // In its matrix.

  __device__ explicit Sequence(const Params& args)
      : matrix(args.blocks.divide(blockIdx.x)),
        number((blockIdx.x - matrix * args.blocks.value()) * (blockDim.x >> args.team_bits) +
               (threadIdx.x >> args.team_bits)),
        args_(args) {}

  __device__ int index() const { return matrix * args_.sequences + number; }
  __device__ bool exists() const { return number < args_.sequences; }
  __device__ bool leads() const { return exists() && member() == 0; }

  // Calls `f(token, is_real, real_before)` for this thread's tokens, and returns how many are real.
  template <class F>
  __device__ __forceinline__ int each_token(F f) const {
    const int size = 1 << args_.team_bits, lanes = min(size, 32), lane = member() % 32;
    const int end = exists() ? args_.length : 0;
    const uint32_t mates = ~0u >> (32 - lanes) << (threadIdx.x % 32 - lane);
    int total = 0;
#pragma unroll 1
    for (int done = 0; done < args_.length; done += kAtOnce * size) {
      const int first = done + (member() - lane) * kAtOnce + lane;
      bool real[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int token = first + i * lanes;
        real[i] = token < end && __ldg(args_.mask + index() * args_.length + token);
      }
      uint32_t words[kAtOnce];
      Prefix prefix{};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        words[i] = __ballot_sync(~0u, real[i]) & mates;
        prefix.total += __popc(words[i]);
      }
      if (size > 32) {
        prefix = scan_warps(prefix.total);
        __syncthreads();
      }
      int before = total + prefix.before;
#pragma unroll
      for (int i = 0; i < kAtOnce; before += __popc(words[i++])) {
        if (first + i * lanes < end) f(first + i * lanes, real[i], before + rank_in(words[i]));
      }
      total += prefix.total;
    }
    return total;
  }

 private:
  __device__ int member() const { return threadIdx.x & ((1 << args_.team_bits) - 1); }

  const Params& args_;
};

__global__ void __launch_bounds__(kMaxTokenThreads)
    count_kernel(const __grid_constant__ Params args) {
  const Sequence sequence(args);
  const int length = sequence.each_token([](int, bool, int) {});
  if (sequence.leads()) args.lengths[sequence.index()] = length;
}

// A group's sequences in the order that fills tiles well: next comes the longest that still fits.
struct Order {
  int starts[kEach] = {};
  int opened[kEach] = {};  // One more than the number of the tile that a sequence opens, or 0.
  int rows = 0;
  int tiles = 0;

  __device__ __forceinline__ Order(const int (&lengths)[kEach], int tile_rows) {
    if (!fill_one_tile(lengths, tile_rows)) fill_in_turns(lengths, tile_rows);
  }

 private:
  // Within a tile any order will do. Returns false if the sequences need several.
  __device__ __forceinline__ bool fill_one_tile(const int (&lengths)[kEach], int tile_rows) {
    int mine = 0;
#pragma unroll
    for (const int length : lengths) mine += length;
    const int all = __reduce_add_sync(~0u, mine);
    if (all > tile_rows) return false;
    rows = all, tiles = all > 0;
    int start = scan_lanes(mine) - mine;
#pragma unroll
    for (int i = 0; i < kEach; start += lengths[i++]) {
      starts[i] = start, opened[i] = start == 0 && lengths[i] > 0;
    }
    return true;
  }

  __device__ __forceinline__ void fill_in_turns(const int (&lengths)[kEach], int tile_rows) {
    constexpr unsigned kFits = 1u << 31;
    static_assert(kMaxPackedLength < kFits / kPackedGroup);
    unsigned bids[kEach];  // Of equal lengths, the first bids highest.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      bids[i] = lengths[i] ? (lengths[i] + 1) * kPackedGroup - 1 - (kEach * threadIdx.x + i) : 0;
    }
    for (int room = 0;;) {
      unsigned best = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        best = max(best, bids[i] && lengths[i] <= room ? bids[i] | kFits : bids[i]);
      }
      best = __reduce_max_sync(~0u, best);
      if (!best) return;
      const bool opens = best < kFits;
      best &= ~kFits, tiles += opens;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (bids[i] == best) bids[i] = 0, starts[i] = rows, opened[i] = opens ? tiles : 0;
      }
      rows += best / kPackedGroup;
      room = (opens ? tile_rows : room) - best / kPackedGroup;
    }
  }
};

// A block is one warp, and has a group.
__global__ void __launch_bounds__(32) order_kernel(const __grid_constant__ Params args) {
  const int matrix = args.groups.divide(blockIdx.x);
  const int mine = (blockIdx.x - matrix * args.groups.value()) * kPackedGroup + kEach * threadIdx.x;
  const int first = matrix * args.sequences + mine, count = args.sequences - mine;
  int lengths[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) lengths[i] = i < count ? args.lengths[first + i] : 0;
  const Order order(lengths, max(args.length, kPackedTileRows));
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i < count) args.in_group[first + i] = {order.starts[i], order.opened[i]};
  }
  if (threadIdx.x == 0) args.of_groups[blockIdx.x] = {order.rows, order.tiles};
}

struct RowsAndTiles {
  Prefix rows;
  Prefix tiles;
};

// Those of the groups before this one, and of the whole matrix. Each warp finds them by itself.
__device__ __forceinline__ RowsAndTiles add_groups(const Params& args, int matrix, int group) {
  RowsAndTiles sums{};
  const int groups = args.groups.value();
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < groups; i += 32) {
    const auto [rows, tiles] = __ldg(args.of_groups + matrix * groups + i);
    sums.rows.total += rows, sums.tiles.total += tiles;
    if (i < group) sums.rows.before += rows, sums.tiles.before += tiles;
  }
  const auto across = [](Prefix mine) {
    return Prefix{__reduce_add_sync(~0u, mine.before), __reduce_add_sync(~0u, mine.total)};
  };
  return {across(sums.rows), across(sums.tiles)};
}

__global__ void __launch_bounds__(kMaxTokenThreads)
    place_kernel(const __grid_constant__ Params args) {
  const Sequence sequence(args);
  const int2 in_group = sequence.exists() ? args.in_group[sequence.index()] : int2{};
  const auto [rows, tiles] = add_groups(args, sequence.matrix, sequence.number / kPackedGroup);
  const int start = rows.before + in_group.x;
  if (sequence.leads()) {
    args.starts[sequence.index()] = start;
    int32_t* list = args.tiles + int64_t{sequence.matrix} * (args.sequences + 2);
    if (in_group.y) list[tiles.before + in_group.y] = start;
    if (sequence.number >= tiles.total) list[1 + sequence.number] = rows.total;
    if (sequence.number == 0) {
      list[0] = tiles.total;
      list[1 + args.sequences] = args.count[sequence.matrix] = rows.total;
    }
  }

  const int top = sequence.matrix * args.sequences * args.length, count = rows.total;
  sequence.each_token([&](int token, bool real, int before) {
    token += sequence.number * args.length;
    args.places[top + token] = real ? start + before : -1;
    if (real) args.tokens[top + start + before] = token;
    if (token >= count) args.tokens[top + token] = -1;
  });
}

}  // namespace

cudaError_t pack_tokens(const PackArgs& call, cudaStream_t stream) {
  const int wanted = std::min(ceil_div(call.length, kAtOnce), kMaxTokenThreads);
  const int team_bits = std::bit_width(wanted - 1u), size = 1 << team_bits;
  const int threads = size > 32 ? size : kPackedGroup;
  const Params args{call, team_bits, ceil_div(call.sequences, threads / size),
                    ceil_div(call.sequences, kPackedGroup)};
  const int blocks = args.matrices * args.blocks.value();
  count_kernel<<<blocks, threads, 0, stream>>>(args);
  order_kernel<<<args.matrices * args.groups.value(), 32, 0, stream>>>(args);
  place_kernel<<<blocks, threads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace jaxkern

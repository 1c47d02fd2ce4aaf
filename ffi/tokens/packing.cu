// Lays the real tokens of a batch out as one matrix, in three steps: count, order and place.
#include "tokens/scan.cuh"
#include "tokens/tokens.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;
constexpr int kEach = 4, kGroup = 32 * kEach;  // The sequences that a lane and a warp put in order.

// A warp has a sequence, and they are numbered through all matrices.
__device__ int own_sequence() { return blockIdx.x * (kThreads / 32) + threadIdx.x / 32; }

// Calls `f(token, is_real, real_before)` for this lane's tokens, and returns how many are real.
template <class F>
__device__ __forceinline__ int each_token(const PackArgs& args, int sequence, F f) {
  int before = 0;
#pragma unroll 4
  for (int first = 0; first < args.length; first += 32) {
    const int token = first + threadIdx.x % 32;
    const bool real = token < args.length && __ldg(args.mask + sequence * args.length + token);
    const uint32_t word = __ballot_sync(~0u, real);
    if (token < args.length) f(token, real, before + rank_in(word));
    before += __popc(word);
  }
  return before;
}

__global__ void __launch_bounds__(kThreads) count_kernel(const PackArgs args) {
  const int sequence = own_sequence();
  if (sequence >= args.matrices * args.sequences) return;
  args.lengths[sequence] = each_token(args, sequence, [](int, bool, int) {});
}

// A group's sequences in the order that fills tiles well: next comes the longest that still fits.
struct Order {
  int starts[kEach] = {};
  int opened[kEach] = {};  // One more than the number of the tile that a sequence opens, or 0.
  int rows = 0;
  int tiles = 0;

  __device__ __forceinline__ Order(const int (&lengths)[kEach], int tile_rows) {
    constexpr unsigned kFits = 1u << 31;
    static_assert(kMaxPackedLength < kFits / kGroup);
    unsigned bids[kEach];  // Of equal lengths, the first bids highest.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      bids[i] = lengths[i] ? (lengths[i] + 1) * kGroup - 1 - (32 * i + threadIdx.x % 32) : 0;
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
      rows += best / kGroup;
      room = (opens ? tile_rows : room) - best / kGroup;
    }
  }
};

// A block has a matrix.
__global__ void __launch_bounds__(kMaxTokenThreads) order_kernel(const PackArgs args) {
  const int first = blockIdx.x * args.sequences;
  int32_t* tile_list = args.tiles + first + 2 * int64_t{blockIdx.x};
  int rows = 0, tiles = 0;
  for (int done = 0; done < args.sequences; done += blockDim.x * kEach) {
    const int mine = done + threadIdx.x / 32 * kGroup + threadIdx.x % 32;
    int lengths[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      lengths[i] = mine + 32 * i < args.sequences ? args.lengths[first + mine + 32 * i] : 0;
    }
    const Order order(lengths, max(args.length, kPackedTileRows));
    const Prefix of_rows = scan_warps(order.rows);
    __syncthreads();
    const Prefix of_tiles = scan_warps(order.tiles);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (mine + 32 * i >= args.sequences) break;
      const int start = rows + of_rows.before + order.starts[i];
      args.starts[first + mine + 32 * i] = start;
      if (order.opened[i]) tile_list[tiles + of_tiles.before + order.opened[i]] = start;
    }
    rows += of_rows.total, tiles += of_tiles.total;
  }
  for (int i = tiles + threadIdx.x; i <= args.sequences; i += blockDim.x) tile_list[1 + i] = rows;
  if (threadIdx.x == 0) tile_list[0] = tiles, args.count[blockIdx.x] = rows;
}

__global__ void __launch_bounds__(kThreads) place_kernel(const PackArgs args) {
  const int sequence = own_sequence();
  if (sequence >= args.matrices * args.sequences) return;
  const int matrix = sequence / args.sequences, top = matrix * args.sequences * args.length;
  const int first = sequence * args.length - top;
  const int start = args.starts[sequence], count = args.count[matrix];
  each_token(args, sequence, [&](int token, bool real, int before) {
    args.places[top + first + token] = real ? start + before : -1;
    if (real) args.tokens[top + start + before] = first + token;
    if (first + token >= count) args.tokens[top + first + token] = -1;
  });
}

}  // namespace

cudaError_t pack_tokens(const PackArgs& args, cudaStream_t stream) {
  const int blocks = ceil_div(args.matrices * args.sequences, kThreads / 32);
  count_kernel<<<blocks, kThreads, 0, stream>>>(args);
  order_kernel<<<args.matrices, threads_for(args.sequences, kEach), 0, stream>>>(args);
  place_kernel<<<blocks, kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace jaxkern

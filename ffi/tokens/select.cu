// A block finds the smallest tickets of one row by radix selection, and lists their places.
#include "tokens/scan.cuh"
#include "tokens/tokens.h"

namespace jaxkern {
namespace {

constexpr int kAtOnce = 8;
constexpr int kBins = 256;

// Hands out the row in rounds. In each, a warp has kAtOnce neighbouring runs of 32 tickets.
class Tickets {
 public:
  __device__ Tickets(const uint32_t* row, int count) : row_(row), count_(count) { load(0); }

  template <class F>
  __device__ __forceinline__ void for_each_round(F f) {
#pragma unroll 1
    for (int first = 0; first < count_; first += kAtOnce * blockDim.x) {
      if (first != first_) load(first);
      f();
    }
  }

  __device__ int place(int i) const {
    return first_ + (threadIdx.x / 32 * kAtOnce + i) * 32 + threadIdx.x % 32;
  }

  // The ticket and then its place, so that no two are equal.
  __device__ uint64_t key(int i) const { return uint64_t{held_[i]} << 32 | unsigned(place(i)); }

 private:
  // Those beyond the row have the largest keys, and so are never chosen.
  __device__ __forceinline__ void load(int first) {
    first_ = first;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) held_[i] = place(i) < count_ ? __ldg(row_ + place(i)) : ~0u;
  }

  const uint32_t* row_;
  const int count_;
  int first_;
  uint32_t held_[kAtOnce];
};

// A key that exactly `keep` keys are at most. Each pass settles one more byte of it, until a whole
// bin is wanted. Random tickets take two or three.
__device__ __forceinline__ uint64_t find_limit(Tickets& tickets, int keep) {
  __shared__ __align__(16) int counts[kBins];
  __shared__ int found_bin, still_wanted;
  uint64_t low = 0;
  for (int shift = 56;; shift -= 8) {
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) counts[bin] = 0;
    __syncthreads();
    tickets.for_each_round([&] {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint64_t bin = (tickets.key(i) ^ low) >> shift;
        if (bin < kBins) atomicAdd(counts + bin, 1);
      }
    });
    __syncthreads();

    if (threadIdx.x < 32) {
      constexpr int kEach = kBins / 32;
      const int* mine = counts + threadIdx.x * kEach;
      int count = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) count += mine[i];
      int wanted = keep - (scan_lanes(count) - count);
#pragma unroll
      for (int i = 0; i < kEach; wanted -= mine[i++]) {
        if (wanted <= 0 || wanted > mine[i]) continue;
        found_bin = threadIdx.x * kEach + i;
        still_wanted = wanted == mine[i] ? 0 : wanted;
      }
    }
    __syncthreads();
    low |= uint64_t(found_bin) << shift;
    keep = still_wanted;
    if (keep == 0) return low | ((uint64_t{1} << shift) - 1);
  }
}

__global__ void __launch_bounds__(kMaxTokenThreads, 2)
    select_kernel(const uint32_t* all_tickets, int32_t* indices, int num_tokens, int keep) {
  Tickets tickets(all_tickets + int64_t{num_tokens} * blockIdx.x, num_tokens);
  const uint64_t limit = find_limit(tickets, keep);

  int32_t* next = indices + int64_t{keep} * blockIdx.x;
  tickets.for_each_round([&] {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) count += tickets.key(i) <= limit;
    const Prefix prefix = scan_warps(__reduce_add_sync(~0u, count));
    int place = prefix.before;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool chosen = tickets.key(i) <= limit;
      const uint32_t all = __ballot_sync(~0u, chosen);
      if (chosen) next[place + rank_in(all)] = tickets.place(i);
      place += __popc(all);
    }
    next += prefix.total;
    __syncthreads();
  });
}

}  // namespace

cudaError_t select_tokens(const uint32_t* tickets, int32_t* indices, int rows, int num_tokens,
                          int keep, cudaStream_t stream) {
  if (rows == 0 || keep == 0) return cudaSuccess;
  select_kernel<<<rows, threads_for(num_tokens, kAtOnce), 0, stream>>>(tickets, indices, num_tokens,
                                                                       keep);
  return cudaGetLastError();
}

}  // namespace jaxkern

// A block sorts one row, in the first of three ways that its values allow.
#include <algorithm>

#include "tokens/scan.cuh"
#include "tokens/tokens.h"

namespace jaxkern {
namespace {

struct Row {
  const int32_t* values;
  int32_t* sorted;
  int keep;
  int num_tokens;
  uint32_t* shared;
  int shared_words;
};

constexpr int kAtOnce = 8;

// Loads this thread's values among the next kAtOnce for each thread, or -1 beyond the row.
__device__ __forceinline__ void load_values(int (&values)[kAtOnce], const Row& row, int first) {
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    const int index = first + i * blockDim.x + threadIdx.x;
    values[i] = index < row.keep ? __ldg(row.values + index) : -1;
  }
}

__device__ __forceinline__ void clear(const Row& row, int words) {
#pragma unroll 1
  for (int i = threadIdx.x; i < words; i += blockDim.x) row.shared[i] = 0;
  __syncthreads();
}

// Distinct tokens need only a bit each. Returns false, with nothing written, for any other row.
__device__ __forceinline__ bool sort_distinct(const Row& row) {
  const int words = ceil_div(row.num_tokens, 32);
  int values[kAtOnce];
  load_values(values, row, 0);
  clear(row, words);
  for (int first = 0;;) {
#pragma unroll
    for (const unsigned value : values) {
      if (value < row.num_tokens) atomicOr(row.shared + value / 32, 1u << value % 32);
    }
    if ((first += kAtOnce * blockDim.x) >= row.keep) break;
    load_values(values, row, first);
  }
  __syncthreads();

  // Each warp lists a run of the words, with a lane for each bit, so that its stores are adjacent.
  const int lane = threadIdx.x % 32, each = ceil_div<unsigned>(words, blockDim.x / 32);
  const int begin = threadIdx.x / 32 * each, end = min(begin + each, words);
  int count = 0;
#pragma unroll 1
  for (int word = begin + lane; word < end; word += 32) count += __popc(row.shared[word]);
  const Prefix prefix = scan_warps(__reduce_add_sync(~0u, count));
  if (prefix.total != row.keep) return false;

  int place = prefix.before;
#pragma unroll 8
  for (int word = begin; word < end; ++word) {
    const uint32_t bits = row.shared[word];
    if (bits >> lane & 1) row.sorted[place + rank_in(bits)] = 32 * word + lane;
    place += __popc(bits);
  }
  return true;
}

// Counts each token, for as many at a time as shared memory holds. Returns false if a value is no
// token.
__device__ bool sort_repeated(const Row& row) {
  int place = 0;
  for (int low = 0; low < row.num_tokens; low += row.shared_words) {
    const int tokens = min(row.shared_words, row.num_tokens - low);
    clear(row, tokens);
    bool strays = false;
#pragma unroll 1
    for (int first = 0; first < row.keep; first += kAtOnce * blockDim.x) {
      int values[kAtOnce];
      load_values(values, row, first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const unsigned value = values[i];
        strays |= value >= row.num_tokens && first + i * blockDim.x + threadIdx.x < row.keep;
        if (value - low < tokens) atomicAdd(row.shared + (value - low), 1);
      }
    }
    if (__syncthreads_or(strays)) return false;

    const int lane = threadIdx.x % 32, each = 32 * ceil_div<unsigned>(tokens, blockDim.x);
    const int begin = threadIdx.x / 32 * each, end = min(begin + each, tokens);
    int in_run = 0;
    for (int token = begin + lane; token < end; token += 32) in_run += row.shared[token];
    const Prefix prefix = scan_warps(__reduce_add_sync(~0u, in_run));
    int next = place + prefix.before;
    for (int token = begin + lane; token - lane < end; token += 32) {
      const int count = token < end ? row.shared[token] : 0, through = scan_lanes(count);
#pragma unroll 1
      for (int i = through - count; i < through; ++i) row.sorted[next + i] = low + token;
      next += __shfl_sync(~0u, through, 31);
    }
    place += prefix.total;
    __syncthreads();
  }
  return true;
}

// A bitonic network in which every comparison ascends, so that the missing values of a length
// that is no power of two act as if they were the largest.
__device__ void sort_any(const Row& row) {
  int32_t* values =
      row.keep <= row.shared_words ? reinterpret_cast<int32_t*>(row.shared) : row.sorted;
  for (int i = threadIdx.x; i < row.keep; i += blockDim.x) values[i] = row.values[i];
  __syncthreads();
  for (unsigned half = 1; half < row.keep; half *= 2) {
    for (unsigned distance = half; distance > 0; distance /= 2) {
      for (unsigned pair = threadIdx.x;; pair += blockDim.x) {
        const unsigned i = 2 * pair - (pair & (distance - 1));
        if (i >= row.keep) break;
        const unsigned j = i ^ (distance == half ? 2 * half - 1 : distance);
        if (j >= row.keep) continue;
        const int a = values[i], b = values[j];
        if (a > b) values[i] = b, values[j] = a;
      }
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < row.keep; i += blockDim.x) row.sorted[i] = values[i];
}

__global__ void __launch_bounds__(kMaxTokenThreads, 2) sort_kernel(Row row) {
  extern __shared__ uint32_t shared[];
  row.values += int64_t{row.keep} * blockIdx.x;
  row.sorted += int64_t{row.keep} * blockIdx.x;
  row.shared = shared;
  if (!sort_distinct(row) && !sort_repeated(row)) sort_any(row);
}

}  // namespace

cudaError_t sort_tokens(const int32_t* indices, int32_t* sorted, int rows, int keep, int num_tokens,
                        cudaStream_t stream) {
  if (rows == 0 || keep == 0) return cudaSuccess;
  // A thread has about as much work in the values as in the words of the bitmap.
  const int threads = threads_for(std::max(keep, num_tokens / 4), kAtOnce);
  // The counters get what shared memory there is without making room for fewer blocks.
  constexpr int kMostWords = kMaxSortedTokens / 32;
  const int words = std::max(ceil_div(num_tokens, 32),
                             std::min({std::max(num_tokens, keep), 16 * threads, kMostWords}));
  const cudaError_t status = cudaFuncSetAttribute(
      sort_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 4 * kMostWords);
  if (status != cudaSuccess) return status;
  sort_kernel<<<rows, threads, 4 * words, stream>>>(
      {indices, sorted, keep, num_tokens, nullptr, words});
  return cudaGetLastError();
}

}  // namespace jaxkern

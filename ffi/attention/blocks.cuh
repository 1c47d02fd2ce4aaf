// What the kernels share whose blocks take one run each, and load its tokens themselves.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "attention/run.cuh"
#include "common/overlap.cuh"

namespace jaxkern {

// The tokens of one head up to `end`, as rows of `bytes` bytes that are `stride` bytes apart.
struct HeadRows {
  const char* data;
  int64_t stride;
  int bytes;
  int end;
};

// Starts copying rows from `first` on to `place(row, chunk)`, with zeros beyond those of the head.
template <int kThreads, int kRows, int kChunks, class Place>
__device__ __forceinline__ void start_rows(const HeadRows& head, int first, Place place) {
  constexpr int kRowsAtOnce = kThreads / kChunks;
  const int chunk = threadIdx.x % kChunks;
  int row = threadIdx.x / kChunks;
  const char* source = head.data + (first + row) * head.stride + chunk * 16;
  const int rows = chunk * 16 < head.bytes ? head.end - first : 0;
#pragma unroll
  for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
        *reinterpret_cast<const cute::uint128_t*>(source), place(row, chunk), row < rows);
    row += kRowsAtOnce;
    source += kRowsAtOnce * head.stride;
  }
}

struct RunRows {
  const AttentionArgs& args;
  const Run& run;
  int element_bytes;

  __device__ HeadRows queries() const {
    return of(args.query, args.query_strides, run.head, run.queries);
  }
  __device__ HeadRows keys() const {
    return of(args.key, args.key_strides, run.key_head, run.keys);
  }
  __device__ HeadRows values() const {
    return of(args.value, args.key_strides, run.key_head, run.keys);
  }

  __device__ HeadRows of(const char* data, const Strides& strides, int head, Span tokens) const {
    return {data + strides.at(run.in_batch(args), 0, head), strides.token,
            args.head_dim * element_bytes, tokens.end};
  }
};

// `pairwise` is the kernel for a bias or a mask that depends on the query.
template <class Kernel>
cudaError_t launch_runs(Kernel plain, Kernel pairwise, const AttentionArgs& args, int queries,
                        int threads, int shared_bytes, Stream stream) {
  const Runs runs(args, queries);
  return launch_on_line(args.is_pairwise() ? pairwise : plain, runs.count(),
                        {.block = dim3(threads), .shared_bytes = shared_bytes}, stream, args, runs);
}

}  // namespace jaxkern

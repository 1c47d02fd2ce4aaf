// A block's share of attention: a run of queries of one head, and the keys that they may see.
#pragma once

#include "attention/scores.cuh"

namespace jaxkern {

inline constexpr int kTermKeys = 512;  // Key terms are computed for this many keys at once.

// The tokens of one head up to `end`, as rows of `bytes` bytes that are `stride` bytes apart.
struct HeadRows {
  const char* data;
  int64_t stride;
  int bytes;
  int end;
};

class Run {
 public:
  // Neighbouring blocks share K and V through L2. The last queries, which see the most keys when
  // causal, start first.
  __device__ Run(const AttentionArgs& args, unsigned block, int queries, int element_bytes)
      : args_(args),
        runs_(ceil_div(args.queries, queries)),
        bytes_(args.head_dim * element_bytes),
        head(block / runs_ % args.heads),
        batch(block / runs_ / args.heads),
        rule(args, batch, head),
        first_query((runs_ - 1 - block % runs_) * queries),
        end_query(min(first_query + queries, rule.queries)),
        first_key(max(first_query - args.window_left, 0)),
        end_key(end_query > first_query ? min(end_query - 1 + args.window_right, rule.keys - 1) + 1
                                        : 0),
        key_start_(batch * args.key_stride * args.keys +
                   head / (args.heads / args.key_heads) * int64_t{bytes_}) {}

  __device__ HeadRows queries() const {
    const int64_t start = batch * args_.query_stride * args_.queries + head * int64_t{bytes_};
    return {args_.query + start, args_.query_stride, bytes_, end_query};
  }
  __device__ HeadRows keys() const {
    return {args_.key + key_start_, args_.key_stride, bytes_, end_key};
  }
  __device__ HeadRows values() const {
    return {args_.value + key_start_, args_.key_stride, bytes_, end_key};
  }

  // The whole block computes the terms of the tiles of keys from `key`.
  template <int kKeyTile>
  __device__ __forceinline__ void fill_terms(float (&terms)[kTermKeys], int key) const {
    const int count = min(kTermKeys, ceil_div(end_key - key, kKeyTile) * kKeyTile);
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) terms[i] = rule.key_term(key + i);
  }

 private:
  const AttentionArgs& args_;
  const unsigned runs_;
  const int bytes_;

 public:
  const int head;
  const int batch;
  const ScoreRule rule;
  const int first_query;
  const int end_query;
  const int first_key;
  const int end_key;

 private:
  const int64_t key_start_;
};

// Launches a block for each run. `pairwise` is the kernel for a bias or a mask that depends on the
// query.
template <class Kernel>
cudaError_t launch_runs(Kernel plain, Kernel pairwise, const AttentionArgs& args, int queries,
                        int threads, int shared_bytes, cudaStream_t stream) {
  const Kernel kernel = args.bias.query_stride || args.mask.query_stride ? pairwise : plain;
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (status != cudaSuccess) return status;
  const unsigned blocks = ceil_div(args.queries, queries) * args.heads * args.batch;
  kernel<<<blocks, threads, shared_bytes, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace jaxkern

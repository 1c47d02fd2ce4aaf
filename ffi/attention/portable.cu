// Attention on mma.sync, for compute capability 8.0 and later.
//
// A block of four warps takes 64 queries of one head, 16 for each warp, and walks over tiles of
// keys. Q, K and V are zero in shared memory beyond their lengths and beyond head_dim, so that
// nothing from padding, not even NaN, enters a product.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "attention/attention.h"
#include "attention/softmax.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;
constexpr int kQueries = 16 * kThreads / 32;
constexpr int kTermTiles = 8;  // Key terms are computed for this many tiles at once.

// Rows are padded by 16 bytes, which spreads the eight rows of an ldmatrix over all banks.
template <int kDim>
using Row = cute::uint128_t[kDim / 8 + 1];

template <int kDim>
union Shared {
  struct {
    Row<kDim> query[kQueries];
    Row<kDim> key[2][kKeyTile];
    Row<kDim> value[2][kKeyTile];
    float terms[kTermTiles * kKeyTile];
  } in;
  float out[kQueries][kDim + 8];
};

template <int kDim, int kRows>
__device__ __forceinline__ void start_copy(Row<kDim> (&tile)[kRows], const uint16_t* head,
                                           int64_t stride, int first, int end, int head_dim) {
  constexpr int kVectors = kDim / 8;
  const int vector = threadIdx.x % kVectors;
  int row = threadIdx.x / kVectors;
  const uint16_t* source = head + (first + row) * stride + vector * 8;
  const int rows = vector * 8 < head_dim ? end - first : 0;
#pragma unroll
  for (int i = 0; i < kRows * kVectors / kThreads; ++i) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
        *reinterpret_cast<const cute::uint128_t*>(source), tile[row][vector], row < rows);
    row += kThreads / kVectors;
    source += kThreads / kVectors * stride;
  }
}

template <DType T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  using Atom = std::conditional_t<T == DType::kBF16, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN>;
  Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b0, b1, d[0], d[1], d[2], d[3]);
}

template <DType T, int kDim>
__device__ __forceinline__ void multiply_keys(Scores& scores, const Row<kDim>* query,
                                              const Row<kDim>* key) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int d = 0; d < kDim / 8; d += 2) {
    uint32_t q[4];
    cute::SM75_U32x4_LDSM_N::copy(query[lane % 16][d + lane / 16], q[0], q[1], q[2], q[3]);
#pragma unroll
    for (int n = 0; n < kKeyTile / 8; n += 2) {
      uint32_t k[4];
      cute::SM75_U32x4_LDSM_N::copy(key[8 * (n + lane / 16) + lane % 8][d + lane / 8 % 2], k[0],
                                    k[1], k[2], k[3]);
      mma<T>(scores[n], q, k[0], k[1]);
      mma<T>(scores[n + 1], q, k[2], k[3]);
    }
  }
}

template <DType T, int kDim>
__device__ __forceinline__ void add_values(float (&out)[kDim / 8][4], const Scores& weights,
                                           const Row<kDim>* value) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < kKeyTile / 8; n += 2) {
    // Two accumulator tiles side by side have the layout of one left operand.
    uint32_t p[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &weights[n + i / 2][i % 2 * 2];
      p[i] = encode_pair<T>(pair[0], pair[1]);
    }
#pragma unroll
    for (int d = 0; d < kDim / 8; d += 2) {
      uint32_t v[4];
      cute::SM75_U16x8_LDSM_T::copy(value[8 * n + lane % 16][d + lane / 16], v[0], v[1], v[2],
                                    v[3]);
      mma<T>(out[d], p, v[0], v[1]);
      mma<T>(out[d + 1], p, v[2], v[3]);
    }
  }
}

// Normalizes a warp's rows and writes them. `staging` is its own, and regroups them into vectors.
template <int kDim>
__device__ __forceinline__ void write_rows(const AttentionArgs& args, int batch, int head,
                                           int first, int real_queries,
                                           const OnlineSoftmax& softmax,
                                           const float (&out)[kDim / 8][4], float factor,
                                           float (*staging)[kDim + 8]) {
  const int lane = threadIdx.x % 32;
  const int64_t first_row = (int64_t{batch} * args.queries + first) * args.heads + head;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = lane / 4 + 8 * h;
    const float total = softmax.total(h);
    const bool attends = first + row < real_queries && total != 0.f;
    const float inverse = __fdividef(1.f, total);
#pragma unroll
    for (int d = 0; d < kDim / 8; ++d) {
      reinterpret_cast<float2*>(staging[row])[4 * d + lane % 4] =
          attends ? float2{out[d][2 * h] * inverse, out[d][2 * h + 1] * inverse} : float2{};
    }
    if (args.logsumexp && lane % 4 == 0 && first + row < args.queries) {
      args.logsumexp[first_row + row * args.heads] =
          attends ? softmax.logsumexp(h, total) : -INFINITY;
    }
  }
  __syncwarp();

  constexpr int kVectors = kDim / 8;
  const int column = lane % kVectors * 8;
  if (column >= args.head_dim) return;
  with_dtype(args.out.dtype, [&](auto tag) {
#pragma unroll
    for (int i = 0; i < kVectors / 2; ++i) {
      const int row = (32 * i + lane) / kVectors;
      if (first + row >= args.queries) break;
      const auto packed = Packed<DType::kF32, 8>::load(staging[row], column);
      float values[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e] = packed[e];
      const int64_t index = (first_row + int64_t{row} * args.heads) * args.head_dim + column;
      Packed<tag.value, 8>::store(args.out.data, index, values, factor);
    }
  });
}

template <DType T, int kDim, bool kPairwise>
__global__ void __launch_bounds__(kThreads, kDim > 64   ? 2
                                            : kPairwise ? 3
                                                        : 4)
    attention_kernel(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);

  // Neighbouring blocks share K and V through L2. The last queries, which see the most keys when
  // causal, start first.
  const unsigned runs = ceil_div(args.queries, kQueries);
  const int first_query = (runs - 1 - blockIdx.x % runs) * kQueries;
  const int head = blockIdx.x / runs % args.heads;
  const int batch = blockIdx.x / runs / args.heads;
  const int warp_row = threadIdx.x / 32 * 16;

  const ScoreRule rule(args, batch, head);
  const int end_query = min(first_query + kQueries, rule.queries);
  const int first_key = max(first_query - args.window_left, 0);
  const int end_key =
      end_query > first_query ? min(end_query - 1 + args.window_right, rule.keys - 1) + 1 : 0;

  const int64_t key_start =
      batch * args.key_stride * args.keys + head / (args.heads / args.key_heads) * args.head_dim;
  const auto start_keys = [&](int key, int slot) {
    if (key < end_key) {
      start_copy<kDim>(shared.in.key[slot], args.key + key_start, args.key_stride, key, end_key,
                       args.head_dim);
      start_copy<kDim>(shared.in.value[slot], args.value + key_start, args.key_stride, key, end_key,
                       args.head_dim);
    }
    cute::cp_async_fence();
  };
  if (first_key < end_key) {
    const int64_t start = batch * args.query_stride * args.queries + head * args.head_dim;
    start_copy<kDim>(shared.in.query, args.query + start, args.query_stride, first_query, end_query,
                     args.head_dim);
  }
  start_keys(first_key, 0);
  const float factor = args.out.static_factor();

  OnlineSoftmax softmax;
  float out[kDim / 8][4] = {};
  unsigned tile = 0;
  for (int key = first_key; key < end_key; key += kKeyTile, ++tile) {
    start_keys(key + kKeyTile, (tile + 1) % 2);
    if (tile % kTermTiles == 0) {
      const int count = min(kTermTiles, ceil_div(end_key - key, kKeyTile)) * kKeyTile;
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += kThreads) {
        shared.in.terms[i] = rule.key_term(key + i);
      }
    }
    cute::cp_async_wait<1>();
    __syncthreads();

    if (first_query + warp_row < end_query) {
      Scores scores = {};
      multiply_keys<T, kDim>(scores, shared.in.query + warp_row, shared.in.key[tile % 2]);
      rule.apply<kPairwise>(scores, first_query + warp_row, key,
                            shared.in.terms + tile % kTermTiles * kKeyTile);
      softmax.update(scores, out);
      add_values<T, kDim>(out, scores, shared.in.value[tile % 2]);
    }
    __syncthreads();  // The next copy, the next terms and the staged result overwrite this tile.
  }

  write_rows<kDim>(args, batch, head, first_query + warp_row, rule.queries, softmax, out, factor,
                   shared.out + warp_row);
}

template <DType T, int kDim, bool kPairwise>
cudaError_t launch(const AttentionArgs& args, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<kDim>);
  static_assert(kBytes <= 99 * 1024, "compute capability 8.6 has no more shared memory");
  const auto kernel = attention_kernel<T, kDim, kPairwise>;
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (status != cudaSuccess) return status;
  const unsigned blocks = ceil_div(args.queries, kQueries) * args.heads * args.batch;
  kernel<<<blocks, kThreads, kBytes, stream>>>(args);
  return cudaGetLastError();
}

template <DType T, int kDim>
cudaError_t launch_for_shape(const AttentionArgs& args, cudaStream_t stream) {
  if (args.bias.query_stride || args.mask.query_stride) {
    return launch<T, kDim, true>(args, stream);
  }
  return launch<T, kDim, false>(args, stream);
}

template <DType T>
cudaError_t launch_for_dtype(const AttentionArgs& args, cudaStream_t stream) {
  if (args.head_dim <= 32) return launch_for_shape<T, 32>(args, stream);
  if (args.head_dim <= 64) return launch_for_shape<T, 64>(args, stream);
  return launch_for_shape<T, kMaxHeadDim>(args, stream);
}

}  // namespace

cudaError_t attention(const AttentionArgs& args, cudaStream_t stream) {
  if (args.batch == 0 || args.queries == 0) return cudaSuccess;
  return args.dtype == DType::kBF16 ? launch_for_dtype<DType::kBF16>(args, stream)
                                    : launch_for_dtype<DType::kF16>(args, stream);
}

}  // namespace jaxkern

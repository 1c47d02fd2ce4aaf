// The matmul for a few rows, where latency counts.
//
// A block takes a small tile, and its warps split the depth. Operands go from global memory
// straight into mma.sync's registers, so most of them are requested at once. The weight is the
// instruction's tall operand, and the rows of x are its columns.
#pragma once

#include <algorithm>

#include "linear/mma.cuh"
#include "linear/output_stage.cuh"

namespace jaxkern::few_rows {

// The order of a sum's terms is free if both operands agree. So each of the four lanes that share a
// row takes 16 adjacent bytes.
constexpr int kQuadBytes = 64;

// Adds the product of 8 bytes from each of two rows of the weight, and from one row of x.
template <DType kInput>
__device__ __forceinline__ void multiply(Sum<kInput> (&sums)[4], uint2 upper, uint2 lower,
                                         uint2 x) {
  if constexpr (kInput == DType::kF8) {
#if __CUDA_ARCH__ < 890
    return __trap();
#endif
    // Every code is exact in float16, whose sums are float32.
    const auto widen = [](uint32_t codes) {
      const auto halves = Array<__half2_raw, 2>::of(
          [&](int i) { return __nv_cvt_fp8x2_to_halfraw2(codes >> 16 * i, __NV_E4M3); });
      return reinterpret_cast<const uint2&>(halves);
    };
    multiply<DType::kF16>(sums, widen(upper.x), widen(lower.x), widen(x.x));
    multiply<DType::kF16>(sums, widen(upper.y), widen(lower.y), widen(x.y));
  } else {
    add_product<kInput>(sums, {upper.x, lower.x, upper.y, lower.y}, x);
  }
}

using Pair = Patch<1, 2>;

// A block is (32, 1, warps). Up to kMaxWarps of them multiply, with kChunks chunks in flight each,
// and the last one fetches the scales and the bias.
template <DType kInput, int kRows, int kColumns, int kMaxWarps, int kChunks>
class Tile {
 public:
  static constexpr int kMaxThreads = 32 * (kMaxWarps + 1);

  static dim3 grid(const Product& product) {
    return dim3(ceil_div(product.rows, kRows), ceil_div(product.columns, kColumns));
  }

  // Even a short depth gets a thread for each pair of results.
  static dim3 block(const Product& product, int least_warps = 0) {
    const int shares = ceil_div(product.depth * byte_width(kInput), kShareBytes);
    const int warps = std::max({shares, kRows * kColumns / 64, least_warps - 1});
    return dim3(32, 1, std::min(warps + warps % 2, kMaxWarps) + 1);
  }

  // Calls `store(pair, row, column)` for this block's results. The last warp first calls `also`,
  // which may write shared memory for `store`.
  template <class Also, class Store>
  __device__ __forceinline__ static void compute(const Product& product, Also also, Store store) {
    __shared__ Parts parts;
    __shared__ Affine column_terms[kColumns];
    __shared__ float row_scales[kRows];

    const int top = blockIdx.x * kRows, left = blockIdx.y * kColumns;
    if (!product.real.any_in(top, min(top + kRows, product.rows))) return;
    const int lane = threadIdx.x, warps = blockDim.z - 1;
    if (threadIdx.z < warps) {
      multiply_shares(product, top, left, parts);
    } else {
      const ProductTerms terms(product, left + lane % kColumns);
      const float row_scale = ProductTerms::row_scale(product, top + lane % kRows);
      also();
      if (lane < kColumns) column_terms[lane] = terms.decode(product);
      if (lane < kRows) row_scales[lane] = row_scale;
    }
    __syncthreads();

    const unsigned first = 2 * (32 * threadIdx.z + lane);
    const int row = first / kColumns, column = first % kColumns;
    if (row >= min(kRows, product.rows - top) || left + column >= product.columns) return;
    Sum<kInput> totals[2] = {};
#pragma unroll 2
    for (int warp = 0; warp < warps; warp += 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i % 2] += parts[warp + i / 2][row][column + i % 2];
    }
    Pair pair;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Affine term = column_terms[column + i];
      pair.at[0][i] = totals[i] * row_scales[row] * term.scale + term.bias;
    }
    store(pair, top + row, left + column);
  }

 private:
  // With half the rows, two rows of the instruction take one line of 128 bytes between them, and
  // likewise two columns. That fetches faster, and the sums of unlike halves are dropped.
  static constexpr int kHalves = kRows < 8 ? 2 : 1;
  static constexpr int kLineRows = 8 / kHalves;
  static constexpr int kChunkBytes = kHalves * kQuadBytes;
  static constexpr int kShareBytes = kChunks * kChunkBytes;
  static constexpr int kAcross = kColumns / kLineRows / 2, kDown = kRows / kLineRows;
  // The sums of each warp. The padding spreads its stores over the banks.
  using Parts = Sum<kInput>[kMaxWarps][kRows][kColumns + 4];

  __device__ __forceinline__ static void multiply_shares(const Product& product, int top, int left,
                                                         Parts& parts) {
    const int lane = threadIdx.x, stride = (blockDim.z - 1) * kShareBytes;
    const int bytes = product.depth * byte_width(kInput);
    const int first = threadIdx.z * kShareBytes + lane % (4 * kHalves) * 16;
    const int mine = lane / (4 * kHalves);
    // Lines of rows: first those of the weight, then those of x. The last row repeats at an edge.
    constexpr int kFirstX = 2 * kAcross, kLines = kFirstX + kDown;
    auto lines = Array<const char*, kLines>::of([&](int i) {
      const int row = i < kFirstX ? min(left + kLineRows * i + mine, product.columns - 1)
                                  : min(top + kLineRows * (i - kFirstX) + mine, product.rows - 1);
      const void* matrix = i < kFirstX ? product.weight.data : product.x.data;
      return opaque(static_cast<const char*>(matrix) + (int64_t{row} * bytes + first));
    });

    Sum<kInput> sums[kAcross][kDown][4] = {};
    int remaining = bytes - first;
#pragma unroll 1
    do {
      uint4 chunks[kChunks][kLines];
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
#pragma unroll
        for (int i = 0; i < kLines; ++i) {
          const auto* address = reinterpret_cast<const uint4*>(lines[i] + c * kChunkBytes);
          chunks[c][i] = c * kChunkBytes < remaining ? __ldg(address) : uint4{};
        }
      }
#pragma unroll
      for (const auto& chunk : chunks) {
#pragma unroll
        for (int i = 0; i < kAcross; ++i) {
#pragma unroll
          for (int j = 0; j < kDown; ++j) {
            const uint4 upper = chunk[2 * i], lower = chunk[2 * i + 1], x = chunk[kFirstX + j];
            multiply<kInput>(sums[i][j], {upper.x, upper.y}, {lower.x, lower.y}, {x.x, x.y});
            multiply<kInput>(sums[i][j], {upper.z, upper.w}, {lower.z, lower.w}, {x.z, x.w});
          }
        }
      }
      for (const char*& line : lines.at) line += stride;
      remaining -= stride;
    } while (__any_sync(~0u, remaining > 0));

#pragma unroll
    for (int i = 0; i < 4 * kAcross * kDown; i += kHalves) {
      const int across = i / 4 / kDown, down = i / 4 % kDown;
      Sum<kInput> sum = sums[across][down][i % 4];
      if constexpr (kHalves == 2) sum += __shfl_xor_sync(~0u, sums[across][down][i % 4 + 1], 4);
      const int row = (8 * down + lane % 4 * 2 + i % 2) / kHalves;
      const int column = kLineRows * (2 * across + i / 2 % 2) + mine;
      if (lane / 4 % kHalves == 0) parts[threadIdx.z][row][column] = sum;
    }
  }
};

// Returns `launch(Tile{})` for a tile of at most kMostRows.
template <int kMostRows, class Launch>
cudaError_t with_tile(const Product& product, const Tiling& tiling, Launch launch) {
  const auto is = [&](int rows, int columns) {
    return tiling.rows == rows && tiling.columns == columns;
  };
  return with_input(product, [&](auto tag) {
    constexpr DType kInput = decltype(tag)::value;
    if (is(4, 8)) return launch(Tile<kInput, 4, 8, 8, 2>{});
    if (is(8, 16)) return launch(Tile<kInput, 8, 16, 8, 4>{});
    if constexpr (kMostRows >= 16) {
      if (is(16, 32)) return launch(Tile<kInput, 16, 32, 16, 2>{});
    }
    return cudaErrorInvalidConfiguration;
  });
}

}  // namespace jaxkern::few_rows

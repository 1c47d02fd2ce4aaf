// `linear` on mma.sync, for the cards other than Hopper.
//
// A block takes one tile, and all of its warps both load and multiply. A multiprocessor holds
// several blocks, so that one's output stage runs under another's main loop.
#pragma once

#include "linear/bands.cuh"
#include "linear/mma.cuh"
#include "linear/output_stage.cuh"
#include "linear/portable/panel.cuh"
#include "linear/prefetch.cuh"

namespace jaxkern::portable {

// A square tile, of which each of the four warps takes a quarter.
template <DType kInput, int kSide>
class Tile {
 public:
  static constexpr DType kDType = kInput;
  static constexpr int kRows = kSide, kColumns = kSide;
  static constexpr int kThreads = 128, kBlocks = kSide == 128 ? 2 : 3;
  // Two of these fit a multiprocessor of every card.
  static constexpr int kRingBytes = 48 * 1024;

  __device__ __forceinline__ static void compute(const Product& product, const LinearOutput& output,
                                                 int top, int left, uint8_t* ring) {
    const ProductTerms terms(product, left + column_at(threadIdx.x % kColumns));
    const float row_scale = ProductTerms::row_scale(product, top + threadIdx.x % kRows);
    const float out_scale = output.out.scales.of(0);
    Sums sums = {};
    multiply(product, top, left, ring, sums);

    cute::cp_async_wait<0>();
    __syncthreads();
    auto& shared = *reinterpret_cast<Terms*>(ring);
    if (threadIdx.x < kColumns) shared.of_columns[threadIdx.x] = terms.decode(product);
    if (threadIdx.x < kRows) shared.of_rows[threadIdx.x] = row_scale;
    __syncthreads();
    write(product, output, scaled(sums, shared), reciprocal(out_scale), top, left);
  }

 private:
  using Values = Fragment<kRows / 32, kColumns / 2>;
  using Sums = Sum<kInput>[Values::kSlabs][Values::kColumns / 8][4];
  static constexpr int kStages = 3, kStageBytes = kRingBytes / kStages;
  static constexpr int kDepthBytes = kStageBytes / (kRows + kColumns), kParts = kDepthBytes / 32;
  using X = Panel<kRows, kDepthBytes, kThreads>;
  using Weight = Panel<kColumns, kDepthBytes, kThreads, 8>;
  static_assert(kThreads >= kRows && kThreads >= kColumns && kRingBytes <= kPortableSharedBytes);

  struct Terms {
    Affine of_columns[kColumns];
    float of_rows[kRows];
  };

  struct Operands {
    uint4 x[Values::kSlabs];
    uint4 weight[Values::kColumns / 16];
  };

  __device__ static int warp_top() { return threadIdx.x / 32 % 2 * (kRows / 2); }
  __device__ static int warp_left() { return threadIdx.x / 64 * Values::kColumns; }
  __device__ static int row_at(int r) { return warp_top() + 8 * r + threadIdx.x % 32 / 4; }

  // The column of the tile that takes a Fragment's column `i`. In this order a thread's values are
  // runs of 8 neighbours, which it can store without a trip through shared memory.
  __device__ static constexpr unsigned column_at(unsigned i) {
    return i / 32 * 32 + i % 8 / 2 * 8 + i % 32 / 8 * 2 + i % 2;
  }

  __device__ __forceinline__ static void multiply(const Product& product, int top, int left,
                                                  uint8_t* ring, Sums& sums) {
    const int bytes = product.depth * byte_width(kInput), lane = threadIdx.x % 32;
    X x(product.x.data, top, product.rows, bytes);
    Weight weight(product.weight.data, left, product.columns, bytes);
    const auto fetch = [&](int stage) {
      x.fetch(ring + stage), weight.fetch(ring + stage + X::kBytes);
      cute::cp_async_fence();
    };
    const typename X::Place in_x(warp_top() + lane % 16, lane / 16);
    const typename Weight::Place in_weight(warp_left() + column_at(lane / 16 * 8 + lane % 8),
                                           lane / 8 % 2);
    const auto read = [&](Operands& operands, int stage, int part) {
#pragma unroll
      for (int s = 0; s < Values::kSlabs; ++s) {
        operands.x[s] = in_x.matrices(ring + stage, 16 * s, 2 * part);
      }
#pragma unroll
      for (int n = 0; n < Values::kColumns / 16; ++n) {
        operands.weight[n] =
            in_weight.matrices(ring + stage + X::kBytes, column_at(16 * n), 2 * part);
      }
    };
    const auto wait_for_next = [] {
      cute::cp_async_wait<kStages - 2>();
      __syncthreads();
    };

#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) fetch(i * kStageBytes);
    int stage = 0, emptied = kRingBytes - kStageBytes;
    Operands operands[2];
    wait_for_next();
    read(operands[0], stage, 0);
#pragma unroll 1
    for (int done = 0; done < bytes; done += kDepthBytes) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part == kParts - 1) {
          wait_for_next();
          emptied = stage;
          stage = stage + kStageBytes == kRingBytes ? 0 : stage + kStageBytes;
        }
        read(operands[(part + 1) % 2], stage, (part + 1) % kParts);
        if (part == 0) fetch(emptied);
        add_products(sums, operands[part % 2]);
      }
    }
  }

  __device__ __forceinline__ static void add_products(Sums& sums, const Operands& operands) {
#pragma unroll
    for (int s = 0; s < Values::kSlabs; ++s) {
#pragma unroll
      for (int n = 0; n < Values::kColumns / 16; ++n) {
        const uint4 weight = operands.weight[n];
        add_product<kInput>(sums[s][2 * n], operands.x[s], {weight.x, weight.y});
        add_product<kInput>(sums[s][2 * n + 1], operands.x[s], {weight.z, weight.w});
      }
    }
  }

  __device__ __forceinline__ static Values scaled(const Sums& sums, const Terms& terms) {
    Values values;
#pragma unroll
    for (int r = 0; r < Values::kRows; ++r) {
      const float scale = is_code(kInput) ? terms.of_rows[row_at(r)] : 1.f;
#pragma unroll
      for (int i = 0; i < Values::kEach; ++i) {
        values(r, i) = sums[r / 2][i / 2][r % 2 * 2 + i % 2] * scale;
      }
    }
    values.apply(terms.of_columns + warp_left());
    return values;
  }

  __device__ __forceinline__ static void write(const Product& product, const LinearOutput& output,
                                               Values values, float factor, int top, int left) {
    activate_and_store(values, output, factor, [&](auto tag, auto round) {
#pragma unroll
      for (int i = 0; i < Values::kEach; i += kVector) {
        const int column = left + warp_left() + 4 * i + threadIdx.x % 4 * kVector;
        const Neighbours<decltype(tag)::value, kVector> out(output, product.rows, top + row_at(0),
                                                            column);
#pragma unroll
        for (int r = 0; r < Values::kRows; ++r) {
          out.store(8 * r, [&](int e) { return round(values(r, i + e), values(r, i + e + 1), r); });
        }
      }
    });
  }
};

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    linear_kernel(const __grid_constant__ Product product,
                  const __grid_constant__ LinearOutput output,
                  Bands<Tile::kRows, Tile::kColumns> tiles, Overlap overlap) {
#if __CUDA_ARCH__ < 890
  if constexpr (Tile::kDType == DType::kF8) return __trap();
#endif
  extern __shared__ __align__(128) uint8_t ring[];
  if (overlap.active) prefetch_parameters<Tile::kThreads>(product);
  const TilePlace tile = tiles.at(product, blockIdx.x);
  overlap.wait_and_admit_next();
  if (product.real.any_in(tile.top, tile.end))
    Tile::compute(product, output, tile.top, tile.left, ring);
}

template <class Tile>
cudaError_t launch(const Product& product, const LinearOutput& output, Stream stream) {
  const Bands<Tile::kRows, Tile::kColumns> tiles(product);
  return launch_on_line(linear_kernel<Tile>, tiles.count(),
                        {.block = Tile::kThreads, .shared_bytes = Tile::kRingBytes}, stream,
                        product, output, tiles);
}

template <DType kInput>
cudaError_t linear(const Product& product, const LinearOutput& output, const Tiling& tiling,
                   Stream stream) {
  const auto is = [&](int side) { return tiling.rows == side && tiling.columns == side; };
  if (is(128)) return launch<Tile<kInput, 128>>(product, output, stream);
  if (is(64)) return launch<Tile<kInput, 64>>(product, output, stream);
  return cudaErrorInvalidConfiguration;
}

}  // namespace jaxkern::portable

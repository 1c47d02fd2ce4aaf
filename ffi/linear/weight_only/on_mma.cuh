// The weight-only matmul on mma.sync: for few rows, where reading the codes is all that counts.
//
// The codes enter the tensor cores as they are, so the weight is never rounded. A span is a stretch
// of the depth within one group. It adds scale * sum(code * x) + offset * sum(x), in float32.
#pragma once

#include <algorithm>

#include "linear/bands.cuh"
#include "linear/mma.cuh"
#include "linear/portable/panel.cuh"
#include "linear/prefetch.cuh"
#include "linear/weight_only/codes.cuh"
#include "linear/weight_only/parts.cuh"
#include "linear/weight_only/term_panel.cuh"

namespace jaxkern::weight_only {

// A warp takes kSlabs times 16 columns. kAcross warps lie side by side, and kDeep of them split
// each stage's depth into slices. It has up to kStages, and kBlocks share a multiprocessor's
// registers.
template <int kTileRows, int kSlabCount, int kWarpsAcross, int kWarpsDeep, int kStageCount,
          int kBlocksEach>
struct Shape {
  static constexpr int kRows = kTileRows, kSlabs = kSlabCount;
  static constexpr int kAcross = kWarpsAcross, kDeep = kWarpsDeep, kStages = kStageCount,
                       kBlocks = kBlocksEach;
  static constexpr int kColumns = 16 * kSlabs * kAcross, kThreads = 32 * kAcross * kDeep;
};

inline constexpr int kSliceBytes = 64;

template <DType kCodes>
inline constexpr int kSlice = kSliceBytes * 8 / bit_width(kCodes);

template <DType kInput, DType kCodes, int kSpan, class Shape>
class Tile : public Shape {
  using Shape::kAcross, Shape::kDeep, Shape::kSlabs;

 public:
  using Shape::kColumns, Shape::kRows, Shape::kThreads;

 private:
  static constexpr int kDepth = kDeep * kSlice<kCodes>;  // Of a stage.
  static constexpr int kSpans = kSlice<kCodes> / kSpan;  // In a slice.
  static constexpr int kPairs = 16 / bit_width(kCodes);  // In a word of codes.
  static constexpr int kSteps = kSpan / 16, kStepsInWord = kPairs / 2, kDown = kRows / 8;

  using X = portable::Panel<kRows, 2 * kDepth, kThreads>;
  using Weight = portable::Panel<kColumns, kDeep * kSliceBytes, kThreads, 2, 256>;
  using Terms = TermPanel<kColumns, kDeep * kSpans, kSpan, kThreads>;
  using Widen = Widening<kInput, kCodes>;
  using Sums = float[kSlabs][kRows / 8][4];

  struct alignas(128) Stage {
    uint8_t x[X::kBytes];
    uint8_t weight[Weight::kBytes];
    typename Terms::Memory terms;
  };

  static constexpr int kStages = std::min<int>(
      Shape::kStages,
      (kPortableSharedBytes - sizeof(TileOutput<kColumns, kThreads>)) / sizeof(Stage));

 public:
  struct Shared {
    union {
      Stage ring[kStages];
      Part<kRows, kColumns> parts[kDeep];
    };
    TileOutput<kColumns, kThreads> output;
  };
  static_assert(kStages >= 2 && sizeof(Shared) <= kPortableSharedBytes);

  __device__ __forceinline__ static void compute(const Product& product, const Scales& groups,
                                                 const LinearOutput& output, TilePlace tile,
                                                 Shared& shared) {
    X x(product.x.data, tile.top, product.rows, 2 * product.depth);
    Weight weight(product.weight.data, tile.left, product.columns, product.depth / (kPairs / 2));
    Terms terms(product, groups, tile.left);
    const auto fetch = [&](Stage& stage, int first) {
      if (first < product.depth) {
        weight.fetch(stage.weight), terms.fetch(stage.terms), x.fetch(stage.x);
      }
      cute::cp_async_fence();
    };
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch(shared.ring[i], i * kDepth);
    shared.output.prepare(product, output, tile.left);

    const Places places;
    const Widen widen;
    Sums sums = {};
    int stage = 0, emptied = kStages - 1;
#pragma unroll 1
    for (int first = 0; first < product.depth; first += kDepth) {
      cute::cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(shared.ring[emptied], first + (kStages - 1) * kDepth);
      groups.offset ? add_slice<true>(sums, places, widen, shared.ring[stage])
                    : add_slice<false>(sums, places, widen, shared.ring[stage]);
      emptied = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }

    __syncthreads();
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      shared.parts[slice()].put(sums[s], warp_left() + 16 * s, Widen::kShrink);
    }
    __syncthreads();
    shared.output.write(output, tile, shared.parts);
  }

 private:
  __device__ static int warp_left() { return threadIdx.x / 32 % kAcross * 16 * kSlabs; }
  __device__ static int slice() { return threadIdx.x / 32 / kAcross; }

  __device__ static int lane() { return threadIdx.x % 32; }

  // The order of a sum's terms is free if both operands agree. So a lane multiplies the word that
  // ldmatrix gives it of each chunk of codes, and the values of x that lie at the same depth.
  struct Places {
    typename Weight::Place weight;
    typename X::Place x;
    int terms;

    __device__ Places()
        : weight(warp_left() + lane() % 16, 4 * slice() + lane() / 16),
          x(lane() / 4, slice() * kSlice<kCodes> / 8 + lane() % 4 * kPairs / 4),
          terms(opaque(Terms::place(slice() * kSpans, warp_left() + lane() / 4))) {}
  };

  template <bool kHasOffsets>
  __device__ __forceinline__ static void add_slice(Sums& sums, const Places& places, Widen widen,
                                                   Stage& stage) {
    // For each slab and pair of chunks: the upper and the lower row of one chunk, and of the other.
    const auto words = Array<uint4, 2 * kSlabs>::of(
        [&](int i) { return places.weight.matrices(stage.weight, 16 * (i / 2), 2 * (i % 2)); });
    const auto codes_at = [&](int s, int step) {
      const int chunk = step / kStepsInWord, i = step % kStepsInWord * 2;
      const uint4 four = words[2 * s + chunk / 2];
      const uint32_t upper = chunk % 2 ? four.z : four.x, lower = chunk % 2 ? four.w : four.y;
      return uint4{widen.pair_at(upper, i), widen.pair_at(lower, i), widen.pair_at(upper, i + 1),
                   widen.pair_at(lower, i + 1)};
    };
    const auto x_at = [&](int n, int step) {
      if constexpr (kCodes == DType::kI4) {
        const uint4 four = places.x.template in<uint4>(stage.x, 8 * n, step / 2 * 4);
        return step % 2 ? uint2{four.z, four.w} : uint2{four.x, four.y};
      } else {
        return places.x.template in<uint2[2]>(stage.x, 8 * n, 2 * step)[lane() % 2];
      }
    };

#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const auto x = Array<uint2, kSteps * kDown>::of(
          [&](int i) { return x_at(i % kDown, span * kSteps + i / kDown); });
      // Adds the product with the codes that `codes(step)` gives.
      const auto multiply = [&](auto& products, auto codes) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const uint4 tall = codes(span * kSteps + step);
#pragma unroll
          for (int n = 0; n < kDown; ++n)
            add_product<kInput>(products[n], tall, x[step * kDown + n]);
        }
      };
      const uint32_t ones = Widen::ones();
      float of_x[kDown][4] = {};
      if (kHasOffsets) multiply(of_x, [&](int) { return uint4{ones, ones, ones, ones}; });
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) {
        float products[kDown][4] = {};
        multiply(products, [&](int step) { return codes_at(s, step); });
        const auto terms = Array<float2, 2>::of(
            [&](int h) { return stage.terms[places.terms + Terms::place(span, 16 * s + 8 * h)]; });
#pragma unroll
        for (int i = 0; i < 4 * kDown; ++i) {
          float& sum = sums[s][i / 4][i % 4];
          sum += terms[i / 2 % 2].x * products[i / 4][i % 4];
          if (kHasOffsets) sum += terms[i / 2 % 2].y * of_x[i / 4][i % 4];
        }
      }
    }
  }
};

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    mma_kernel(const __grid_constant__ Product product, const __grid_constant__ Scales groups,
               const __grid_constant__ LinearOutput output,
               Bands<Tile::kRows, Tile::kColumns> tiles, Overlap overlap) {
  extern __shared__ __align__(128) uint8_t memory[];
  if (overlap.active) prefetch_parameters<Tile::kThreads>(product, groups);
  const TilePlace tile = tiles.at(product, blockIdx.x);
  overlap.wait_and_admit_next();
  if (!product.real.any_in(tile.top, tile.end)) return;
  Tile::compute(product, groups, output, tile, *reinterpret_cast<typename Tile::Shared*>(memory));
}

template <DType kInput, DType kCodes>
cudaError_t on_mma(const Product& product, const Scales& groups, const LinearOutput& output,
                   const Tiling& tiling, Stream stream) {
  const auto launch = [&]<class Tile>(Tile) {
    const Bands<Tile::kRows, Tile::kColumns> tiles(product);
    return launch_on_line(mma_kernel<Tile>, tiles.count(),
                          {.block = Tile::kThreads, .shared_bytes = sizeof(typename Tile::Shared)},
                          stream, product, groups, output, tiles);
  };
  cudaError_t status = cudaErrorInvalidConfiguration;
  const auto offer = [&]<class Shape>(Shape) {
    if (tiling.rows != Shape::kRows || tiling.columns != Shape::kColumns) return;
    if (groups.group.value() % kSlice<kCodes> == 0) {
      status = launch(Tile<kInput, kCodes, kSlice<kCodes>, Shape>{});
    } else if constexpr (Shape::kSlabs <= 4) {  // Otherwise the terms do not fit.
      status = groups.group.value() % 64 == 0 ? launch(Tile<kInput, kCodes, 64, Shape>{})
                                              : launch(Tile<kInput, kCodes, kLeastGroup, Shape>{});
    }
  };
  offer(Shape<8, 2, 1, 8, 3, 2>{});
  offer(Shape<8, 4, 1, 4, 3, 2>{});
  offer(Shape<16, 2, 1, 4, 3, 2>{});
  offer(Shape<32, 4, 2, 2, 3, 2>{});
  // Large models' widths tend to be 7 times a power of two, which these spread evenly over a card.
  if constexpr (kCodes == DType::kI4) {
    offer(Shape<8, 7, 1, 4, 2, 2>{});
    offer(Shape<16, 7, 1, 4, 2, 2>{});
  }
  return status;
}

}  // namespace jaxkern::weight_only

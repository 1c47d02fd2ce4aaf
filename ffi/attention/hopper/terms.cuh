// What is added to a tile's scores, on its way from shared memory into registers.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "attention/hopper/products.cuh"

namespace jaxkern::hopper {

// The key terms of a tile, in an order that lets a thread load four of its own at once.
template <int kKeys>
struct alignas(16) KeyTerms {
  float4 fours[kKeys / 16][4];

  __device__ void set(unsigned key, float term) {
    (&fours[key / 16][key / 2 % 4].x)[key / 8 % 2 * 2 + key % 2] = term;
  }

  // Calls `f(n, i, term)` for each place in a thread's scores.
  template <class F>
  __device__ __forceinline__ void each(F f) const {
#pragma unroll
    for (int n = 0; n < kKeys / 8; n += 2) {
      const float4 four = fours[n / 2][threadIdx.x % 4];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        f(n, i, four.x), f(n, i + 1, four.y), f(n + 1, i, four.z), f(n + 1, i + 1, four.w);
      }
    }
  }
};

// These read a warp's 16 rows, from `row`, of a slab's tile of a bias or a mask.
template <int N>
struct HalfBias {
  Packed pairs[N / 2];

  __device__ __forceinline__ void read(void* memory, int row) {
    const unsigned lane = threadIdx.x % 32;
    auto& tile = *static_cast<Tile<kSlab, 16 * N>*>(memory);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      uint32_t* words = pairs[n / 2].words;
      cute::SM75_U32x4_LDSM_N::copy(
          tile.template at<cute::uint128_t>(row + lane % 16, 16 * n + lane / 16 * 16), words[0],
          words[1], words[2], words[3]);
    }
  }

  template <DType T>
  __device__ __forceinline__ float at(int n, int i) const {
    return decode_element<T>(pairs[n / 2], n % 2 * 4 + i);
  }
};

// Calls `f(n, i, pair)` with the entries for a thread's scores [n][i] and [n][i + 1].
template <class Pair, int N, class F>
__device__ __forceinline__ void read_pairs(void* memory, int row, F f) {
  constexpr int kBytes = sizeof(Pair);
  const unsigned lane = threadIdx.x % 32;
  auto& tile = *static_cast<Tile<kSlab, 4 * N * kBytes>*>(memory);
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    f(i / 2, i % 2 * 2,
      tile.template at<Pair>(row + lane / 4 + i % 2 * 8, i / 2 * 4 * kBytes + lane % 4 * kBytes));
  }
}

// Calls `f(n, i, bias)` for each place in a thread's scores.
template <int N, class F>
__device__ __forceinline__ void read_bias(DType dtype, void* memory, int row, F f) {
  Floats::with(dtype, [&](auto tag) {
    if constexpr (tag.value == DType::kF32) {
      read_pairs<float2, N>(
          memory, row, [&](int n, int i, float2 pair) { f(n, i, pair.x), f(n, i + 1, pair.y); });
    } else {
      HalfBias<N> bias;
      bias.read(memory, row);
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) f(i / 4, i % 4, bias.template at<tag.value>(i / 4, i % 4));
    }
  });
}

template <int N>
__device__ __forceinline__ void apply_mask(Scores<N>& scores, void* memory, int row) {
  read_pairs<uint16_t, N>(memory, row, [&](int n, int i, uint32_t pair) {
    if (!(pair & 0xFF)) scores[n][i] = -INFINITY;
    if (!(pair & 0xFF00)) scores[n][i + 1] = -INFINITY;
  });
}

}  // namespace jaxkern::hopper

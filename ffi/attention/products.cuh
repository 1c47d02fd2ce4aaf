// Attention's two products on mma.sync, for each kind of input.
//
// A warp multiplies M tiles of 16 queries. Q, K and V lie in shared memory as rows of 16-byte
// chunks. One step of a product takes two chunks: 16 halves, or 8 floats.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/vector.cuh"

namespace jaxkern {

template <int N>
using Words = Array<uint32_t, N>;

// Rows are padded by a chunk, which spreads the eight rows of an ldmatrix over all banks.
template <int kChunks>
using Row = cute::uint128_t[kChunks + 1];

template <class Atom>
__device__ __forceinline__ void mma(float (&d)[4], const Words<4>& a, const Words<2>& b) {
  Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2], d[3]);
}

// Each policy says how a loaded word is rounded, and how to add a product of rounded words.
template <DType T>
struct Halves {
  static constexpr int kBytes = 2;
  static constexpr DType kDType = T;

  __device__ static uint32_t round(uint32_t word) { return word; }

  __device__ __forceinline__ static void add(float (&d)[4], const Words<4>& a, const Words<2>& b) {
    mma<std::conditional_t<T == DType::kBF16, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                           cute::SM80_16x8x16_F32F16F16F32_TN>>(d, a, b);
  }
};

struct Tf32 {
  static constexpr int kBytes = 4;
  static constexpr DType kDType = DType::kF32;

  // The tensor core would cut the low bits off, which shrinks every value.
  __device__ static uint32_t round(uint32_t word) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
    return word;
  }

  __device__ __forceinline__ static void add(float (&d)[4], const Words<4>& a, const Words<2>& b) {
    mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(d, a, b);
  }
};

// Full precision, as three TF32 products of each float's leading bits and its remainder.
struct SplitFloats {
  static constexpr int kBytes = 4;
  static constexpr DType kDType = DType::kF32;

  __device__ static uint32_t round(uint32_t word) { return word; }

  __device__ __forceinline__ static void add(float (&d)[4], const Words<4>& a, const Words<2>& b) {
    // The tensor core rounds its sums toward zero, so it is given only short ones.
    float part[4] = {};
    Tf32::add(part, remainder(a), leading(b));
    Tf32::add(part, leading(a), remainder(b));
    Tf32::add(part, leading(a), leading(b));
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += part[i];
  }

 private:
  template <int N>
  __device__ __forceinline__ static Words<N> leading(const Words<N>& words) {
    return Words<N>::of([&](int i) { return words[i] & 0xFFFFE000; });
  }

  template <int N>
  __device__ __forceinline__ static Words<N> remainder(const Words<N>& words) {
    return Words<N>::of([&](int i) {
      const float rest = __uint_as_float(words[i]) - __uint_as_float(leading(words)[i]);
      return Tf32::round(__float_as_uint(rest));
    });
  }
};

template <class Math, int kChunks, int M, int N>
__device__ __forceinline__ void multiply_keys(float (&scores)[M][N][4], const Row<kChunks>* query,
                                              const Row<kChunks>* key) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < kChunks / 2; ++step) {
    const auto q = Array<Words<4>, M>::of([&](int m) {
      Words<4> words;
      cute::SM75_U32x4_LDSM_N::copy(query[16 * m + lane % 16][2 * step + lane / 16], words[0],
                                    words[1], words[2], words[3]);
      return Words<4>::of([&](int i) { return Math::round(words[i]); });
    });
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      Words<2> k[2];
      cute::SM75_U32x4_LDSM_N::copy(key[8 * (n + lane / 16) + lane % 8][2 * step + lane / 8 % 2],
                                    k[0][0], k[0][1], k[1][0], k[1][1]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Words<2> rounded{Math::round(k[i][0]), Math::round(k[i][1])};
#pragma unroll
        for (int m = 0; m < M; ++m) Math::add(scores[m][n + i], q[m], rounded);
      }
    }
  }
}

// The channel of out[m][d][2 * h + e], as add_values leaves it.
template <class Math>
__device__ __forceinline__ int out_channel(int d, int e) {
  const int column = threadIdx.x % 4 * 2 + e;
  return Math::kBytes == 2 ? 8 * d + column : d / 4 * 32 + 4 * column + d % 4;
}

template <class Math, int M, int D, int N>
  requires(Math::kBytes == 2)
__device__ __forceinline__ void add_values(float (&out)[M][D][4], const float (&weights)[M][N][4],
                                           const Row<D>* value) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    // Two accumulator tiles side by side have the layout of one left operand.
    const auto p = Array<Words<4>, M>::of([&](int m) {
      return Words<4>::of([&](int i) {
        const float* pair = &weights[m][n + i / 2][i % 2 * 2];
        return encode_pair<Math::kDType>(pair[0], pair[1]);
      });
    });
#pragma unroll
    for (int d = 0; d < D; d += 2) {
      Words<2> v[2];
      cute::SM75_U16x8_LDSM_T::copy(value[8 * n + lane % 16][d + lane / 16], v[0][0], v[0][1],
                                    v[1][0], v[1][1]);
#pragma unroll
      for (int i = 0; i < 2 * M; ++i) Math::add(out[i / 2][d + i % 2], p[i / 2], v[i % 2]);
    }
  }
}

// ldmatrix cannot transpose floats. Instead, the keys of a step are taken in the order in which
// threads hold their weights, and the channels in an order that lets a thread load four at once.
template <class Math, int M, int D, int N>
  requires(Math::kBytes == 4)
__device__ __forceinline__ void add_values(float (&out)[M][D][4], const float (&weights)[M][N][4],
                                           const Row<2 * D>* value) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const auto p = Array<Words<4>, M>::of([&](int m) {
      return Words<4>::of(
          [&](int i) { return Math::round(__float_as_uint(weights[m][n][i % 2 * 2 + i / 2])); });
    });
#pragma unroll
    for (int d = 0; d < D; d += 4) {
      const auto rows = Array<Words<4>, 2>::of([&](int e) {
        const auto& chunk = value[8 * n + lane % 4 * 2 + e][2 * d + lane / 4];
        const uint4 four = reinterpret_cast<const uint4&>(chunk);
        return Words<4>{four.x, four.y, four.z, four.w};
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Words<2> v{Math::round(rows[0][i]), Math::round(rows[1][i])};
#pragma unroll
        for (int m = 0; m < M; ++m) Math::add(out[m][d + i], p[m], v);
      }
    }
  }
}

}  // namespace jaxkern

// The results of the tensor cores in a thread's registers, and their rounding.
#pragma once

#include "common/vector.cuh"

namespace jaxkern {

// What a column's values are multiplied by, and what is then added.
struct Affine {
  float scale;
  float bias;
};

// A thread's values of a tile, as mma.sync and wgmma leave them. A slab gives a warp 16 rows, and
// four neighbouring lanes share each row.
template <int kSlabCount, int kTileColumns>
struct Fragment {
  static constexpr int kSlabs = kSlabCount;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kRows = 2 * kSlabs;
  static constexpr int kEach = kColumns / 4;  // Values in each of those rows.
  using PerRow = Array<float, kRows>;

  float at[kSlabs][2 * kEach];

  // How far row `r` of this thread is below the first of its warp, where slabs are 64 rows apart.
  __device__ static int row(int r) { return r / 2 * 64 + r % 2 * 8 + threadIdx.x % 32 / 4; }

  // Value `i` of that row, which is in column 8 * (i / 2) + 2 * (lane % 4) + i % 2.
  __device__ __forceinline__ float& operator()(int r, int i) {
    return at[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2];
  }

  // Calls `f(value, r)` for each value.
  template <class F>
  __device__ __forceinline__ void each(F f) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) f((*this)(r, i), r);
    }
  }

  __device__ __forceinline__ void apply(const Affine* terms) {
#pragma unroll
    for (int i = 0; i < kEach; i += 2) {
      const float4 two = reinterpret_cast<const float4*>(terms)[2 * i + threadIdx.x % 4];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        (*this)(r, i) = (*this)(r, i) * two.x + two.y;
        (*this)(r, i + 1) = (*this)(r, i + 1) * two.z + two.w;
      }
    }
  }
};

// Calls `store(Tag<dtype>, round)`, where `round(low, high, r)` gives the bits of two neighbours
// in row `r`. Codes are multiplied by that row's factor first.
template <int kRows, class Store>
__device__ __forceinline__ void store_rounded(DType dtype, const Array<float, kRows>& factors,
                                              Store store) {
  FloatsAndBytes::with(dtype, [&](auto tag) {
    constexpr DType T = decltype(tag)::value;
    store(tag, [&](float low, float high, int r) {
      if constexpr (T == DType::kF32) {
        return float2{low, high};
      } else {
        return encode_pair<T>(low, high, factors[r]);
      }
    });
  });
}

}  // namespace jaxkern

// The end of the weight-only matmul on mma.sync. Its warps hold parts of the sums, and hold them
// transposed, so they meet in shared memory.
#pragma once

#include "linear/bands.cuh"
#include "linear/output_stage.cuh"

namespace jaxkern::weight_only {

// A tile's sums over a part of the depth. The padding spreads the stores over the banks.
template <int kRows, int kColumns>
struct alignas(16) Part {
  float at[kRows][kColumns + 4];

  // Takes a warp's sums for the 16 columns from `left`, 8 rows after 8 rows.
  __device__ __forceinline__ void put(const float (&sums)[kRows / 8][4], int left, float factor) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
      at[row][left + i % 4 / 2 * 8 + lane / 4] = sums[i / 4][i % 4] * factor;
    }
  }
};

// It lies in the shared memory of a block of kThreads.
template <int kColumns, int kThreads>
class TileOutput {
 public:
  // A barrier must come between this and `write`.
  __device__ __forceinline__ void prepare(const Product& product, const LinearOutput& output,
                                          int left) {
    static_assert(kColumns <= kThreads);
    if (threadIdx.x >= kColumns) return;
    const ProductTerms terms(product, left + threadIdx.x);
    if (threadIdx.x == 0) factor_ = static_factor(output.out);
    terms_[threadIdx.x] = terms.decode(product);
  }

  template <int kRows, int kParts>
  __device__ __forceinline__ void write(const LinearOutput& output, TilePlace tile,
                                        const Part<kRows, kColumns> (&parts)[kParts]) const {
#pragma unroll 1
    for (unsigned i = 4 * threadIdx.x; i < (tile.end - tile.top) * kColumns; i += 4 * kThreads) {
      const int row = i / kColumns, column = i % kColumns;
      Array<float, 4> sums{};
#pragma unroll
      for (const auto& part : parts) {
        const float4 four = reinterpret_cast<const float4&>(part.at[row][column]);
        sums = sums + Array<float, 4>{four.x, four.y, four.z, four.w};
      }
      Patch<1, 4> values;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        values.at[0][e] = sums[e] * terms_[column + e].scale + terms_[column + e].bias;
      }
      activate_and_store(values, output, factor_, [&](auto tag, auto round) {
        const Neighbours<decltype(tag)::value, 4> out(output, tile.end, tile.top + row,
                                                      tile.left + column);
        out.store(0, [&](int e) { return round(values.at[0][e], values.at[0][e + 1], 0); });
      });
    }
  }

 private:
  alignas(16) Affine terms_[kColumns];
  float factor_;
};

}  // namespace jaxkern::weight_only

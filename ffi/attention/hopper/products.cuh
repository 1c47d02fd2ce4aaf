// Attention's two products on wgmma. A warpgroup multiplies a slab of 64 queries.
#pragma once

#include <utility>

#include "attention/scores.cuh"
#include "common/hopper/wgmma.cuh"

namespace jaxkern::hopper {

inline constexpr int kSlab = 64;

// sums = a b, or with `add` sums += a b, over 32 bytes. `a` is a descriptor or four registers.
template <class T, cute::SM90::GMMA::Major kMajor = cute::SM90::GMMA::Major::K, int N, class... A>
__device__ __forceinline__ void multiply(float (&sums)[N][4], bool add, uint64_t b, A... a) {
  namespace gmma = cute::SM90::GMMA;
  using Shape = cute::tuple<cute::Int<kSlab>, cute::Int<8 * N>, cute::Int<32 / sizeof(T)>>;
  using Atom = std::conditional_t<
      sizeof...(A) == 1,
      decltype(gmma::ss_op_selector<T, T, float, Shape, gmma::Major::K, kMajor>()),
      decltype(gmma::rs_op_selector<T, T, float, Shape, gmma::Major::K, kMajor>())>;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Atom::fma(a..., b, sums[kIndex / 4][kIndex % 4]...,
              add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, 4 * N>{});
}

// A matrix in shared memory as the copy engine leaves it: in panels of swizzled rows.
template <int kRowCount, int kWidthBytes>
struct alignas(1024) Tile {
  static constexpr int kRows = kRowCount;
  static constexpr int kRowBytes = kWidthBytes == 64 ? 64 : kSwizzleBytes;
  static constexpr int kPanels = ceil_div(kWidthBytes, kRowBytes);
  static constexpr int kChunks = kWidthBytes / 16;

  uint8_t panels[kPanels][kRows][kRowBytes];

  template <class T = uint4>
  __device__ __forceinline__ T& at(unsigned row, unsigned byte) {
    const unsigned swizzle = row * kRowBytes / 128 % (kRowBytes / 16) * 16;
    return reinterpret_cast<T&>(panels[byte / kRowBytes][row][byte % kRowBytes ^ swizzle]);
  }

  template <DType T>
  __device__ __forceinline__ bool clear_if_poison(int row, bool real = true) {
    return jaxkern::clear_if_poison<T, kChunks>([&](int c) -> uint4& { return at(row, 16 * c); },
                                                real);
  }

  __device__ uint64_t operand() const {
    return descriptor<kRowBytes>(this, 0, kPanels > 1 ? panels[kPanels > 1] : nullptr);
  }

  // Moves an operand to a step of a product that sums over 32 bytes of each row.
  __device__ static uint64_t across(uint64_t operand, int step) {
    return advanced(operand, 32 * step / kRowBytes * kRows * kRowBytes + 32 * step % kRowBytes);
  }
};

// 16-bit floats as the left operand of a product, for each step of 16 columns.
template <int kColumns>
using LeftOperand = uint32_t[kColumns / 16][4];

}  // namespace jaxkern::hopper

// What Hopper's kernels share about wgmma.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>

#include "common/operands.h"

namespace jaxkern::hopper {

inline constexpr int kWarpgroup = 128;
inline constexpr int kSharedBytes = 227 * 1024;  // The most that a block can have.

// An operand in shared memory has rows of this many bytes, and starts on a multiple of 1,024. The
// 16-byte chunks of row r are swizzled: chunk c lies at c ^ (r % 8).
inline constexpr int kSwizzleBytes = 128;

template <DType T>
using CuteElement =
    std::conditional_t<byte_width(T) == 1,
                       std::conditional_t<T == DType::kI8, int8_t, cute::float_e4m3_t>,
                       std::conditional_t<T == DType::kBF16, cute::bfloat16_t, cute::half_t>>;

// Describes the operand that starts `offset` bytes into a tile. Its fields count 16 bytes. Rows of
// 64 bytes are swizzled in pairs. A transposed operand that is wider than a row goes on in a
// `second` panel, and in others as far apart.
template <int kRowBytes = kSwizzleBytes>
__device__ __forceinline__ uint64_t descriptor(const void* tile, int offset,
                                               const void* second = nullptr) {
  using Swizzle = cute::SM90::GMMA::LayoutType;
  cute::GmmaDescriptor layout;
  layout.bitfield.layout_type_ =
      static_cast<uint8_t>(kRowBytes == 64 ? Swizzle::B64 : Swizzle::B128);
  layout.bitfield.stride_byte_offset_ = 8 * kRowBytes / 16;
  const uint32_t address = cute::cast_smem_ptr_to_uint(tile) % (1 << 18) / 16;
  const uint32_t apart =
      second ? static_cast<const char*>(second) - static_cast<const char*>(tile) : 0;
  return layout.desc_ | (address + offset / 16 + (apart << 12));
}

// The operand that starts `bytes` further on. With `alone`, its second panel stays where it is.
__device__ __forceinline__ uint64_t advanced(uint64_t descriptor, int bytes, bool alone = false) {
  const uint32_t low = static_cast<uint32_t>(descriptor) + bytes / 16 - (alone ? bytes << 12 : 0);
  return descriptor >> 32 << 32 | low;
}

// The same integers, which the compiler then knows to be the same across the warp. It needs that
// for descriptors and for the branches around wgmma, or they take several times as long.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  int words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int& word : words) word = __shfl_sync(~0u, word, 0);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Stops the compiler from moving uses of registers across the asynchronous wgmma.
template <class T, int N>
__device__ __forceinline__ void pin(T (&registers)[N]) {
#pragma unroll
  for (T& each : registers) {
    if constexpr (std::is_array_v<T>) {
      pin(each);
    } else {
      cute::warpgroup_fence_operand(each);
    }
  }
}

}  // namespace jaxkern::hopper

// What Hopper's kernels share about wgmma.
#pragma once

#include <cute/arch/mma_sm90.hpp>

namespace jaxkern::hopper {

inline constexpr int kWarpgroup = 128;

// An operand in shared memory has rows of this many bytes, and starts on a multiple of 1,024. The
// 16-byte chunks of row r are swizzled: chunk c lies at c ^ (r % 8).
inline constexpr int kSwizzleBytes = 128;

// Describes the operand that starts `offset` bytes into a tile. Its fields count 16 bytes.
__device__ __forceinline__ uint64_t descriptor(const void* tile, int offset) {
  cute::GmmaDescriptor layout;
  layout.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  layout.bitfield.stride_byte_offset_ = 8 * kSwizzleBytes / 16;
  const uint32_t address = cute::cast_smem_ptr_to_uint(tile) % (1 << 18) / 16;
  return layout.desc_ | (address + offset / 16);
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

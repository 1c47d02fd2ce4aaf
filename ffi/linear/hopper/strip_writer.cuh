// Rounds strips to the result's dtype and hands them to the copy engine, which clips at the edges.
//
// Each warp has staging boxes of its own, so that writing needs no barrier between warps.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "linear/hopper/tensor_map.h"
#include "linear/output_stage.cuh"

namespace jaxkern::hopper {

inline constexpr int kBoxRows = 16;

// A box is a whole strip, or half of one in float32.
__host__ __device__ constexpr int box_bytes(DType dtype) { return is_code(dtype) ? 64 : 128; }

inline cudaError_t describe_result(CUtensorMap& map, const Sink& out, int rows, int columns) {
  return describe(map, out.data, rows, int64_t{columns} * byte_width(out.dtype), kBoxRows,
                  box_bytes(out.dtype));
}

class StripWriter {
 public:
  static constexpr int kBoxes = 2;

  struct alignas(1024) Staging {
    uint8_t boxes[kBoxes][kBoxRows * 128];
  };

  __device__ StripWriter(Staging& staging, const CUtensorMap& map, const Sink& out)
      : staging_(staging), map_(map), dtype_(out.dtype), factor_(out.static_factor()) {}

  __device__ __forceinline__ void write(const Strip& strip, int row, int column) {
    FloatsAndBytes::with(dtype_, [&](auto tag) { write_as<tag.value>(strip, row, column); });
  }

  // Shared memory must outlive the copies.
  __device__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  template <DType T>
  __device__ __forceinline__ void write_as(const Strip& strip, int row, int column) {
    const int lane = threadIdx.x % 32;
    const int byte = column * byte_width(T);
    if constexpr (T == DType::kF32) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Place<T> place(acquire(), lane / 4, lane % 4 * 8);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* pair = strip + 16 * half + 2 * i;
          place.template at<float2>(i % 2, i / 2 * 32) = {pair[0], pair[1]};
        }
        send(row, byte + 128 * half);
      }
    } else {
      uint32_t pairs[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        pairs[i] = encode_pair<T>(strip[2 * i], strip[2 * i + 1], factor_);
      }
      if constexpr (is_code(T)) {
        const Place<T> place(acquire(), lane / 4, lane % 4 * 2);
#pragma unroll
        for (int i = 0; i < 16; ++i) place.template at<uint16_t>(i % 2, i / 2 * 8) = pairs[i];
      } else {
        const Place<T> place(acquire(), lane % 16, lane / 16 * 16);
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
          cute::SM90_U32x4_STSM_N::copy(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3],
                                        place.template at<cute::uint128_t>(0, i * 8));
        }
      }
      send(row, byte);
    }
  }

  // A thread's first address in a box. In the copy engine's swizzle, the number of the 128-byte
  // line permutes the 16-byte units of a row, so each further address is one XOR away.
  template <DType T>
  struct Place {
    static constexpr unsigned kBytes = box_bytes(T);
    uint32_t address;

    __device__ Place(const uint8_t* box, unsigned row, unsigned byte)
        : address(cute::cast_smem_ptr_to_uint(box) + row * kBytes +
                  (byte ^ (row * kBytes / 128 % (kBytes / 16) * 16))) {}

    // `bytes` further right, which shares no bit with `byte`, and `eights` times 8 rows down.
    template <class Value>
    __device__ __forceinline__ Value& at(int eights, unsigned bytes) const {
      const uint32_t moved = (address ^ (bytes / 16 * 16)) + bytes % 16 + eights * 8 * kBytes;
      return *static_cast<Value*>(__cvta_shared_to_generic(moved));
    }
  };

  // The next box, once the copy that last used it has read it.
  __device__ __forceinline__ const uint8_t* acquire() const {
    cute::tma_store_wait<kBoxes - 1>();
    __syncwarp();
    return staging_.boxes[next_];
  }

  __device__ __forceinline__ void send(int row, int byte) {
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_2D::copy(&map_, staging_.boxes[next_], byte, row);
      cute::tma_store_arrive();
    }
    __syncwarp();
    next_ = (next_ + 1) % kBoxes;
  }

  Staging& staging_;
  const CUtensorMap& map_;
  const DType dtype_;
  const float factor_;
  unsigned next_ = 0;
};

}  // namespace jaxkern::hopper

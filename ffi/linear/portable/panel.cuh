// Some rows of a matrix, which pass through shared memory a stretch at a time, by cp.async.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

#include "common/vector.cuh"

namespace jaxkern::portable {

inline constexpr int kChunkBytes = 16;

// The chunks of a row are swizzled, so that these fall into different banks: one chunk from each of
// eight rows, two from four, or four from two. Those rows are pairs, which lie kPairStep apart.
// A miss in L2 fetches kAhead bytes.
template <int kRows, int kRowBytes, int kThreads, int kPairStep = 2, int kAhead = 128>
class Panel {
 public:
  static constexpr int kBytes = kRows * kRowBytes;

  // Where a chunk lies in the panel.
  class Place {
   public:
    __device__ Place(int row, int chunk)
        : byte_(opaque(row * kRowBytes + (chunk ^ swizzle(row)) * kChunkBytes)) {}

    // A chunk further on, by constants that have no bit in common with the row and the chunk.
    template <class T = cute::uint128_t>
    __device__ __forceinline__ T& in(uint8_t* panel, unsigned rows, unsigned chunks = 0) const {
      const unsigned moved = byte_ ^ (chunks % 8 ^ swizzle(rows)) * kChunkBytes;
      return *reinterpret_cast<T*>(panel + moved + rows * kRowBytes + chunks / 8 * 128);
    }

    __device__ __forceinline__ uint4 matrices(uint8_t* panel, int rows, int chunks) const {
      uint4 words;
      cute::SM75_U32x4_LDSM_N::copy(in(panel, rows, chunks), words.x, words.y, words.z, words.w);
      return words;
    }

   private:
    __device__ static constexpr unsigned swizzle(unsigned row) {
      const unsigned pair = row / kPairStep;
      return (kRowBytes > 64 ? row % 2 * 4 : 0) | pair % 2 * 2 | pair / 2 % 2;
    }

    unsigned byte_;
  };

  // For the rows from `first` of a matrix with `rows` rows of `row_bytes`.
  __device__ Panel(const void* matrix, int first, int rows, int row_bytes)
      : place_(row(), chunk()),
        stride_(row_bytes),
        rows_left_(opaque(min(rows - first, kRows) - row())),
        bytes_left_(row_bytes - chunk() * kChunkBytes),
        source_(static_cast<const char*>(matrix) + int64_t{first + row()} * row_bytes +
                chunk() * kChunkBytes) {}

  // Starts to copy the next stretch. Whatever lies beyond the matrix becomes zero.
  __device__ __forceinline__ void fetch(uint8_t* panel) {
    const int rows = bytes_left_ > 0 ? rows_left_ : 0;
#pragma unroll
    for (int below = 0; below < kRows; below += kRowsAtOnce) {
      if (kRowsAtOnce > kRows && row() >= kRows) break;
      asm volatile("cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(&place_.in(panel, below))),
                   "l"(source_ + int64_t{below} * stride_), "r"(below < rows ? 16 : 0),
                   "n"(kAhead));
    }
    source_ += kRowBytes, bytes_left_ -= kRowBytes;
  }

 private:
  static constexpr int kChunks = kRowBytes / kChunkBytes, kRowsAtOnce = kThreads / kChunks;
  static_assert(kRowsAtOnce > 0 && (kRows % kRowsAtOnce == 0 || kRowsAtOnce > kRows));

  __device__ static int row() { return threadIdx.x / kChunks; }
  __device__ static int chunk() { return threadIdx.x % kChunks; }

  Place place_;
  int stride_;
  int rows_left_;
  int bytes_left_;
  const char* source_;
};

}  // namespace jaxkern::portable

// How kernels see their arguments: plain pointers, with the dtype as a run-time value.
#pragma once

#include <cuda_runtime.h>

#include <bit>
#include <cstdint>
#include <type_traits>

#include "common/card.h"
#include "common/stream.h"

namespace jaxkern {

// The most rows or columns. It leaves kernels room to round up in 32 bits.
inline constexpr int kMaxExtent = 1 << 30;

// int4 is packed over the whole array, with the first of two codes in the low half of a byte.
enum class DType : uint8_t { kF32, kBF16, kF16, kI8, kF8, kI4, kI32, kBool };

template <DType T>
using Tag = std::integral_constant<DType, T>;

__host__ __device__ constexpr int bit_width(DType dtype) {
  if (dtype == DType::kF32 || dtype == DType::kI32) return 32;
  if (dtype == DType::kBF16 || dtype == DType::kF16) return 16;
  return dtype == DType::kI4 ? 4 : 8;
}

__host__ __device__ constexpr int byte_width(DType dtype) { return bit_width(dtype) / 8; }

__host__ __device__ constexpr bool is_code(DType dtype) {
  return dtype == DType::kI8 || dtype == DType::kF8 || dtype == DType::kI4;
}

__host__ __device__ constexpr bool is_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16;
}

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

// Divides an int that is not negative by a run-time constant, with a multiplication.
class Divisor {
 public:
  Divisor(int value = 1)
      : value_(value),
        shift_(std::bit_width(value - 1u)),
        multiplier_(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value)) {}
  __host__ __device__ int value() const { return value_; }
  __device__ int divide(int n) const {
    return static_cast<uint32_t>(uint64_t{2u * n} * multiplier_ >> 32) >> shift_;
  }
  __device__ int64_t divide_wide(int64_t n) const {
    return n <= INT32_MAX ? divide(n) : n / value_;
  }

 private:
  int value_;
  int shift_;
  uint32_t multiplier_;
};

// The scales of a matrix of codes, as [rows or 1, groups], and offsets of the same shape or null.
struct Scales {
  float* scale = nullptr;
  float* offset = nullptr;
  int row_stride = 0;
  bool grouped = false;  // Whether a row has several.
  Divisor group{kMaxExtent};

  // The one scale of a row, or 1 for floats.
  __device__ float of(int row) const { return scale ? scale[row_stride ? row : 0] : 1.f; }

  __device__ int64_t index(int row, int column) const {
    return int64_t{row} * row_stride + group.divide(column);
  }
};

// A row-major matrix to read, aligned to 16 bytes. Absent if `data` is null.
struct Source {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t bytes = 0;
  Scales scales;

  // Whether it holds floats, or symmetric 8-bit codes with at most one scale for each row.
  bool plain() const { return dtype != DType::kI4 && !scales.offset && !scales.grouped; }
};

// A row-major matrix to write, aligned to 16 bytes. Absent if `data` is null.
struct Sink {
  void* data = nullptr;
  DType dtype = DType::kF32;
  Scales scales;
  bool measured = false;  // Whether the kernel writes the scales. It reads static ones.
  bool symmetric = true;
  bool full_range = false;

  bool plain() const { return dtype != DType::kI4 && symmetric && !full_range && !scales.grouped; }
};

// Memory that a kernel may use as it likes. Absent if `data` is null.
struct Scratch {
  float* data = nullptr;
  int64_t floats = 0;
};

// Rows come as matrices of `period` rows, of which the first `lengths[matrix]` are real.
// Every row is real if `lengths` is null.
struct RealRows {
  const int32_t* lengths = nullptr;
  Divisor period;

  __device__ bool has(int row) const {
    if (!lengths) return true;
    const int matrix = period.divide(row);
    return row - matrix * period.value() < lengths[matrix];
  }

  __device__ bool any_in(int first, int end) const {
    if (!lengths) return true;
    const int rows = period.value();
    for (int matrix = period.divide(first), start = matrix * rows; start < end; start += rows) {
      const int skipped = first > start ? first - start : 0;
      if (skipped < lengths[matrix++]) return true;
    }
    return false;
  }
};

}  // namespace jaxkern

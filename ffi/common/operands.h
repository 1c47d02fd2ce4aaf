// How kernels see their arguments: plain pointers, with the dtype as a run-time value.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jaxkern {

enum class DType : uint8_t { kF32, kBF16, kF16, kI8, kF8, kI32, kBool };

__host__ __device__ constexpr int byte_width(DType dtype) {
  if (dtype == DType::kF32 || dtype == DType::kI32) return 4;
  return dtype == DType::kBF16 || dtype == DType::kF16 ? 2 : 1;
}

__host__ __device__ constexpr bool is_code(DType dtype) {
  return dtype == DType::kI8 || dtype == DType::kF8;
}

__host__ __device__ constexpr bool is_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16;
}

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

template <class... Pointers>
bool aligned16(Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

// A row-major matrix to read: floats, or 8-bit codes with their scales. Absent if `data` is null.
struct Source {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  const float* scale = nullptr;
  bool scale_per_row = false;

  __device__ float scale_of(int64_t row) const {
    return scale ? scale[scale_per_row ? row : 0] : 1.f;
  }
};

// A row-major matrix to write. Codes have either one static scale, which the kernel reads, or a
// scale for each row, which it measures and writes. Absent if `data` is null.
struct Sink {
  void* data = nullptr;
  DType dtype = DType::kF32;
  const float* static_scale = nullptr;
  float* measured_scale = nullptr;

  // What values are multiplied by before they are rounded, unless the scale is measured.
  __device__ float static_factor() const { return static_scale ? 1.f / *static_scale : 1.f; }
};

// Rows come as matrices of `period` rows, of which the first `lengths[matrix]` are real.
// Every row is real if `lengths` is null.
struct RealRows {
  const int32_t* lengths = nullptr;
  int period = 1;

  __device__ bool any_in(int first, int end) const {
    if (!lengths) return true;
    for (int matrix = first / period, start = matrix * period; start < end; start += period) {
      const int skipped = first > start ? first - start : 0;
      if (skipped < lengths[matrix++]) return true;
    }
    return false;
  }
};

}  // namespace jaxkern

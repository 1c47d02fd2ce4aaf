// Descriptions of matrices for the copy engine (TMA).
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <initializer_list>

namespace jaxkern::hopper {

// Describes a row-major matrix as bytes, whatever its dtype, to be moved in boxes of `box_rows` by
// `box_bytes` (64 or 128), swizzled by that width. Loads beyond its edges give zeros, and stores
// there are dropped.
cudaError_t describe(CUtensorMap& map, const void* data, int64_t rows, int64_t row_bytes,
                     int box_rows, int box_bytes);

inline cudaError_t first_error(std::initializer_list<cudaError_t> statuses) {
  for (const cudaError_t status : statuses) {
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace jaxkern::hopper

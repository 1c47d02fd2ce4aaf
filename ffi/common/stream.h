// Where a kernel is launched, and whether that went well.
#pragma once

#include <cuda_runtime.h>

#include <initializer_list>

namespace jaxkern {

struct Stream {
  cudaStream_t handle;
  // Whether a kernel may start while the one before it ends; see overlap.cuh. One that is launched
  // on the bare handle never does.
  bool overlaps = false;
  // Whether a matmul starts on its last rows, which the kernel before it has left in L2.
  bool backwards = false;

  operator cudaStream_t() const { return handle; }
};

inline cudaError_t first_error(std::initializer_list<cudaError_t> statuses) {
  for (const cudaError_t status : statuses) {
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace jaxkern

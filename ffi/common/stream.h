// Where a kernel is launched.
#pragma once

#include <cuda_runtime.h>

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

}  // namespace jaxkern

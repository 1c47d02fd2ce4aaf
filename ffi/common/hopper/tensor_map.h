// Descriptions of arrays for the copy engine (TMA).
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <initializer_list>

#include "common/stream.h"

namespace jaxkern::hopper {

struct Axis {
  int64_t extent;
  int box = 1;         // How many of them one copy moves.
  int64_t stride = 1;  // In bytes. Beyond the first axis, a multiple of 16.
};

// Describes an array as bytes, whatever its dtype, from its innermost axis outwards. The box of
// that one is 64 or 128 bytes, and is swizzled by that width. Loads beyond the array's edges give
// zeros, and stores there are dropped.
cudaError_t describe(CUtensorMap& map, const void* data, std::initializer_list<Axis> axes,
                     CUtensorMapL2promotion on_miss = CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

}  // namespace jaxkern::hopper

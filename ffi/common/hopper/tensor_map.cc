#include "common/hopper/tensor_map.h"

namespace jaxkern::hopper {

cudaError_t describe(CUtensorMap& map, const void* data, std::initializer_list<Axis> axes,
                     CUtensorMapL2promotion on_miss) {
  // Looked up at run time, so that the module loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorSymbolNotFound;

  cuuint64_t extents[5], strides[5];
  cuuint32_t box[5], rank = 0;
  for (const Axis& axis : axes) {
    extents[rank] = axis.extent, strides[rank] = axis.stride, box[rank] = axis.box;
    ++rank;
  }
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, rank, const_cast<void*>(data), extents,
             strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B, on_miss,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace jaxkern::hopper

#include "common/vector.cuh"
#include "convert/convert.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;

__global__ void pack_kernel(const Source codes, void* packed) {
  const int64_t vector = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t left = codes.bytes - vector * kVector;
  if (left <= 0) return;
  Packed wide;
  load_anywhere<DType::kI8, true>(wide, codes, vector * kVector);
  const Packed narrow = encode<DType::kI4>(decode<DType::kI8>(wide));
  char* address = vector_at<DType::kI4>(packed, vector);
  left >= kVector ? store<DType::kI4>(address, narrow)
                  : store_some<DType::kI4>(address, narrow, (1u << left) - 1);
}

}  // namespace

cudaError_t pack_int4(const Source& codes, void* packed, cudaStream_t stream) {
  if (codes.bytes == 0) return cudaSuccess;
  pack_kernel<<<ceil_div<int64_t>(codes.bytes, kThreads * kVector), kThreads, 0, stream>>>(codes,
                                                                                           packed);
  return cudaGetLastError();
}

}  // namespace jaxkern

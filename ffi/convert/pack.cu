#include "common/vector.cuh"
#include "convert/convert.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;

// The codes of padded rows, which nothing has written, become zeros.
__device__ __forceinline__ Packed load_real(const PackInt4Args& args, int64_t index) {
  Packed codes{};
  int row = index / args.width, column = index % args.width;
  const int count = min(args.codes.bytes - index, int64_t{kVector});
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count && args.real.has(row)) {
      codes.words[i / 4] |= __ldg(static_cast<const uint8_t*>(args.codes.data) + index + i)
                            << i % 4 * 8;
    }
    if (++column == args.width) column = 0, ++row;
  }
  return codes;
}

__global__ void pack_kernel(const __grid_constant__ PackInt4Args args) {
  const int64_t vector = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t left = args.codes.bytes - vector * kVector;
  if (left <= 0) return;
  Packed wide;
  if (args.real.lengths) {
    wide = load_real(args, vector * kVector);
  } else {
    load_anywhere<DType::kI8, true>(wide, args.codes, vector * kVector);
  }
  const Packed narrow = encode<DType::kI4>(decode<DType::kI8>(wide));
  char* address = vector_at<DType::kI4>(args.packed, vector);
  left >= kVector ? store<DType::kI4>(address, narrow)
                  : store_some<DType::kI4>(address, narrow, (1u << left) - 1);
}

}  // namespace

cudaError_t pack_int4(const PackInt4Args& args, cudaStream_t stream) {
  if (args.codes.bytes == 0) return cudaSuccess;
  pack_kernel<<<ceil_div<int64_t>(args.codes.bytes, kThreads * kVector), kThreads, 0, stream>>>(
      args);
  return cudaGetLastError();
}

}  // namespace jaxkern

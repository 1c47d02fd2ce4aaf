// What kernels assume of a card, and what they ask of it.
#pragma once

#include <cuda_runtime.h>

namespace jaxkern {

// The most shared memory for a block of a portable kernel: that of compute capability 8.6.
inline constexpr int kPortableSharedBytes = 99 * 1024;

// About as many threads as fill a card. Less work is spread thinly, since its time is that of one
// thread.
inline constexpr int kFillingThreads = 1 << 17;

// Of the card that launches go to.
inline cudaError_t ask_card(int& answer, cudaDeviceAttr question) {
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  return status == cudaSuccess ? cudaDeviceGetAttribute(&answer, question, device) : status;
}

}  // namespace jaxkern

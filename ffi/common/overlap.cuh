// Lets a kernel set itself up while the one before it ends, by programmatic dependent launch.
#pragma once

#include "common/vector.cuh"

namespace jaxkern {

// The last parameter of such a kernel.
struct Overlap {
  bool active;

  // Every thread calls this before it reads or writes global memory, and before it leaves.
  __device__ __forceinline__ void wait() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }

  // The next kernel starts once a thread of each block has called this, or the block has ended. It
  // follows `wait`, so that at most two kernels share the card.
  __device__ __forceinline__ void admit_next() const {
#if __CUDA_ARCH__ >= 900
    if (active) asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  // For a kernel with nothing to set up.
  __device__ __forceinline__ void wait_and_admit_next() const { wait(), admit_next(); }
};

// Calls an array into L2, which is safe even while another kernel writes it. In each block, the
// same kThreads neighbours call this.
template <unsigned kThreads>
__device__ __forceinline__ void prefetch_share(const void* data, unsigned bytes) {
  constexpr unsigned kMostBlocks = 1024;  // More could overflow the step, and would start too late.
  const unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
  const unsigned blocks = min(gridDim.x * gridDim.y, kMostBlocks);
  if (block >= blocks) return;
#pragma unroll 1
  for (unsigned byte = (block * kThreads + threadIdx.x % kThreads) * kPrefetchBytes; byte < bytes;
       byte += blocks * kThreads * kPrefetchBytes) {
    prefetch_to_l2(data, byte);
  }
  __syncwarp();
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  unsigned cluster = 0;  // The blocks in each, if it has clusters.
};

// Calls `f(config)`.
template <class F>
cudaError_t with_config(const LaunchShape& shape, Stream stream, F f) {
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{shape.grid, shape.block, static_cast<size_t>(shape.shared_bytes),
                            stream, attributes};
  const auto add = [&](cudaLaunchAttributeID id) -> auto& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (shape.cluster) add(cudaLaunchAttributeClusterDimension).clusterDim = {shape.cluster, 1, 1};
  if (stream.overlaps) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  return f(config);
}

template <class Kernel, class... Args>
cudaError_t launch_kernel(Kernel kernel, const LaunchShape& shape, Stream stream,
                          const Args&... args) {
  return with_config(shape, stream, [&](const cudaLaunchConfig_t& config) {
    return cudaLaunchKernelEx(&config, kernel, args..., Overlap{stream.overlaps});
  });
}

// The same for a grid that is one line of blocks, each of which may have over 48 KB.
template <class Kernel, class... Args>
cudaError_t launch_on_line(Kernel kernel, int64_t blocks, LaunchShape shape, Stream stream,
                           const Args&... args) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  shape.grid = blocks;
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
  return status == cudaSuccess ? launch_kernel(kernel, shape, stream, args...) : status;
}

}  // namespace jaxkern

// What a matmul can call into L2 while the kernel before it ends.
#pragma once

#include "common/overlap.cuh"
#include "linear/linear.h"

namespace jaxkern {

// A small matmul spends much of its time waiting for these to come from DRAM.
template <int kThreads>
__device__ __forceinline__ void prefetch_parameters(const Product& product) {
  constexpr int64_t kMostBytes = 16 << 20;
  prefetch_share<kThreads>(product.weight.data, min(product.weight.bytes, kMostBytes));
  prefetch_share<kThreads>(product.bias.data, product.bias.bytes);
  const Scales& scales = product.weight.scales;
  prefetch_share<kThreads>(scales.scale, scales.row_stride * product.columns * sizeof(float));
}

// The same for a weight-only matmul.
template <int kThreads>
__device__ __forceinline__ void prefetch_parameters(const Product& product, const Scales& groups) {
  constexpr int64_t kMostTerms = 1 << 20;
  prefetch_parameters<kThreads>(product);
  const int bytes = sizeof(float) * min(int64_t{groups.row_stride} * product.columns, kMostTerms);
  prefetch_share<kThreads>(groups.scale, bytes);
  prefetch_share<kThreads>(groups.offset, groups.offset ? bytes : 0);
}

}  // namespace jaxkern

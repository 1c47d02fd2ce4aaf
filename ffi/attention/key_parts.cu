// Joins the results of attention on parts of the keys. Neighbouring lanes take a part each.
#include <bit>

#include "attention/softmax.cuh"
#include "common/vector.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ AttentionArgs whole, const float* outs,
                const float2* totals, int parts, int lanes, int rows) {
  const int vectors = whole.head_dim / kVector, part = threadIdx.x % lanes;
  const int vector = (blockIdx.x * kThreads + threadIdx.x) / lanes, row = vector / vectors;
  const float factor = static_factor(whole.out);
  float2 own{-INFINITY, 0.f};
  Packed packed{};
  if (part < parts && row < rows) {
    own = totals[part * rows + row];
    load<DType::kF32>(packed, vector_at<DType::kF32>(outs, part * rows * vectors + vector));
  }
  float origin = own.x;
  for (int step = 1; step < lanes; step *= 2)
    origin = fmaxf(origin, __shfl_xor_sync(~0u, origin, step));
  float total = own.y == 0.f ? 0.f : own.y * fast_exp2(own.x - origin);
  auto sums = Vector::of([&](int e) { return __uint_as_float(packed.words[e]) * total; });
  for (int step = 1; step < lanes; step *= 2) {
    total += __shfl_xor_sync(~0u, total, step);
    sums = sums + Vector::of([&](int e) { return __shfl_xor_sync(~0u, sums[e], step); });
  }
  if (part > 0 || row >= rows) return;

  if (vector == row * vectors) write_total(whole, row, origin, total);
  FloatsAndBytes::with(whole.out.dtype, [&](auto tag) {
    store<tag.value>(
        vector_at<tag.value>(whole.out.data, vector),
        encode<tag.value>(sums * (total == 0.f ? 0.f : factor * reciprocal<true>(total))));
  });
}

}  // namespace

cudaError_t join_key_parts(const AttentionArgs& parts, const AttentionArgs& whole, Stream stream) {
  const int lanes = std::bit_ceil<unsigned>(parts.key_parts), rows = whole.rows();
  const int blocks = ceil_div(rows * (whole.head_dim / kVector) * lanes, kThreads);
  join_kernel<<<blocks, kThreads, 0, stream>>>(whole, static_cast<const float*>(parts.out.data),
                                               parts.totals, parts.key_parts, lanes, rows);
  return cudaGetLastError();
}

}  // namespace jaxkern

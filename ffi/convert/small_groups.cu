// A team would spend a vector or two on each group that is smaller than one. Here a thread takes a
// group, element by element.
#include <algorithm>

#include "common/row/grid.cuh"
#include "convert/convert.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;

template <DType T, int kSize>
__global__ void __launch_bounds__(kThreads)
    small_groups_kernel(const __grid_constant__ ConvertArgs args, GridRule rule, Divisor per_row) {
  const int group = blockIdx.x * kThreads + threadIdx.x, row = per_row.divide(group);
  if (row >= args.rows || !args.real.has(row)) return;
  const int first = (group - row * per_row.value()) * kSize,
            last = min(kSize, args.width - first) - 1;
  const int64_t start = int64_t{row} * args.width + first;
  // A short group repeats its last value, which leaves its range alone.
  const auto values = Array<float, kSize>::of(
      [&](int i) { return decode<T>(load_float_bits(args.x.data, T, start + min(i, last))); });

  Range range;
  range.cover<false>([&](auto f) {
#pragma unroll
    for (const float value : values.at) f(value);
  });
  const Grid grid = args.out.symmetric ? rule.fit<true>({0.f, Max{}(-range.low, range.high)})
                                       : rule.fit<false>(range);
  args.out.scales.scale[group] = grid.scale;
  if (!args.out.symmetric) args.out.scales.offset[group] = grid.offset;

  const auto scaled = (values + -grid.offset) * reciprocal<true>(grid.scale);
  Codes::with(args.codes, [&](auto tag) {
    const Packed codes =
        encode<tag.value>(Vector::of([&](int i) { return scaled[min(i, kSize - 1)]; }));
    const Packed bytes =
        tag.value == DType::kI4 ? encode<DType::kI8>(decode<DType::kI4>(codes)) : codes;
    store_some<DType::kI8>(static_cast<char*>(args.out.data) + start, bytes,
                           ((2u << last) - 1) % (1u << kSize));
  });
}

template <DType T, int kSize = 1>
void launch(const ConvertArgs& args, int size, cudaStream_t stream) {
  if constexpr (kSize + 1 < kVector) {
    if (size > kSize) return launch<T, kSize + 1>(args, size, stream);
  }
  const int per_row = ceil_div(args.width, kSize);
  small_groups_kernel<T, kSize><<<ceil_div(args.rows * per_row, kThreads), kThreads, 0, stream>>>(
      args, GridRule(args.codes, args.out), per_row);
}

}  // namespace

cudaError_t quantize_small_groups(const ConvertArgs& args, cudaStream_t stream) {
  const int size = std::min(args.out.scales.group.value(), args.width);
  if (args.x.dtype == DType::kF32) {
    launch<DType::kF32>(args, size, stream);
  } else if (args.x.dtype == DType::kBF16) {
    launch<DType::kBF16>(args, size, stream);
  } else {
    launch<DType::kF16>(args, size, stream);
  }
  return cudaGetLastError();
}

}  // namespace jaxkern

// A warp takes 256 columns, and walks down its rows.
#include "common/row/column_sums.cuh"
#include "common/row/fold.cuh"
#include "linear/training.h"

namespace jaxkern {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// That of x * sigmoid(gate), where the gate rises with x at this `rate`.
__device__ __forceinline__ float gated_slope(float x, float gate, float rate) {
  const float share = __fdividef(1.f, 1.f + fast_exp2(gate * -kLog2E));
  return share + x * rate * share * (1.f - share);
}

template <Activation kActivation>
__device__ __forceinline__ float slope(float x) {
  if (kActivation == Activation::kRelu) return x > 0.f;
  x = Min{}(Max{}(x, -100.f), 100.f);  // Beyond these it is 0 or 1, and a square may overflow.
  if (kActivation == Activation::kSilu) return gated_slope(x, x, 1.f);
  if (kActivation == Activation::kGeluTanh) {
    constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
    return gated_slope(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  }
  return .5f + .5f * erff(x * 0.707106781f) + x * 0.39894228f * fast_exp2(x * x * (-.5f * kLog2E));
}

template <Activation kActivation>
__global__ void __launch_bounds__(kThreads, 4)
    activation_backward_kernel(const __grid_constant__ RowGradient args, int across) {
  const int part = blockIdx.x / across, vectors = args.width / kVector;
  const int column = blockIdx.x % across * 32 + threadIdx.x;
  const int group = part / args.parts, end = column < vectors ? (group + 1) * args.rows : 0;
  const int step = args.parts * kWarps;

  using Loads = Array<Packed, 2>;
  const auto start = [&](int row) {
    const int64_t at = int64_t{row} * vectors + column;
    return Loads::of([&](int i) {
      const Source& source = i ? args.cotangent : args.x;
      Packed packed;
      Floats::with(source.dtype, [&](auto tag) {
        load<tag.value>(packed, vector_at<tag.value>(source.data, at));
      });
      return packed;
    });
  };
  const auto finish = [](const Source& source, const Packed& packed) {
    Vector values;
    Floats::with(source.dtype, [&](auto tag) { values = decode<tag.value>(packed); });
    return values;
  };

  Vector sums{};
  int row = group * args.rows + part % args.parts * kWarps + threadIdx.y;
  Loads loads;
  if (row < end) loads = start(row);
#pragma unroll 1
  for (; row < end; row += step) {
    const Vector x = finish(args.x, loads[0]);
    Vector pull = finish(args.cotangent, loads[1]);
    if (row + step < end) loads = start(row + step);
    pull = pull * Vector::of([&](int i) { return slope<kActivation>(x[i]); });
    if (!args.real.has(row)) pull = Vector{};
    sums = sums + pull;
    store_floats(args.gradient, int64_t{row} * vectors + column, pull);
  }
  float* mine = args.sums + (int64_t{part} * vectors + column) * kVector;
  store_column_sums<kThreads>(column < vectors ? mine : nullptr, sums);
}

}  // namespace

cudaError_t activation_backward(const RowGradient& args, Activation activation,
                                cudaStream_t stream) {
  using enum Activation;
  const auto kernel = activation == kGeluErf    ? activation_backward_kernel<kGeluErf>
                      : activation == kGeluTanh ? activation_backward_kernel<kGeluTanh>
                      : activation == kRelu     ? activation_backward_kernel<kRelu>
                                                : activation_backward_kernel<kSilu>;
  const int across = ceil_div(args.width, 32 * kVector);
  const int64_t blocks = int64_t{across} * args.groups * args.parts;
  if (activation == kNone || blocks > INT32_MAX) return cudaErrorInvalidValue;
  kernel<<<blocks, dim3(32, kWarps), 0, stream>>>(args, across);
  return cudaGetLastError();
}

}  // namespace jaxkern

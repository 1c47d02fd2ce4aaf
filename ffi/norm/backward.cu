// A team walks down its rows, finds their statistics again, and keeps its column sums in registers.
#include "common/row/column_sums.cuh"
#include "common/row/launch.cuh"
#include "common/row/reader.cuh"
#include "norm/backward.h"
#include "norm/deviation.cuh"

namespace jaxkern {
namespace {

constexpr int kMostVectors = 3, kThreads = kMaxBackwardWidth / kVector / kMostVectors;

template <class Team>
__global__ void __launch_bounds__(kThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardArgs args) {
  using Values = typename Team::Values;
  using Rows = Reader<Team, Plain<Floats>>;
  const int group = blockIdx.x / args.parts, part = blockIdx.x % args.parts;
  const int end = (group + 1) * args.rows, step = args.parts * blockDim.y;
  const float share = 1.f / args.width;
  Values for_gamma{}, for_beta{}, for_bias{};

  // A block's teams share barriers and warps, so those without a real row work on zeros.
#pragma unroll 1
  for (int first = group * args.rows + part * blockDim.y; first < end; first += step) {
    const int row = min(first + threadIdx.y, end - 1);
    const bool exists = first + threadIdx.y < end, real = exists && args.real.has(row);
    Team team({row, 0, args.width, args.width});
    const Rows x(team, args.x, row), cotangent(team, args.cotangent, row);
    const auto of_x = x.start(), of_cotangent = cotangent.start();
    if (row + step < end) {  // The sums leave no registers for loading a row ahead.
      prefetch_row(team, args.x, row + step);
      prefetch_row(team, args.cotangent, row + step);
      prefetch_row(team, args.skip, row + step);
      prefetch_row(team, args.total_cotangent, row + step);
    }
    Values values, pull;
    x.merge(values, of_x, Replace{});
    if (args.skip.data) Rows(team, args.skip, row).template merge<true>(values, Add{});
    ColumnTerms(team, args.bias, args.bias.data).merge(values, Add{});
    cotangent.merge(pull, of_cotangent, Replace{});
    if (!real) values = pull = Values{};

    const auto mean = [&](const Values& terms) {
      return team.sum(terms, [](float term) { return term; }) * share;
    };
    if (!args.rms) {
      values = values + -team.first_value(values);
      values = values + -mean(values);
    }
    const float inverse = inverse_deviation(mean(values * values), args.epsilon);
    values = values * inverse;
    for_gamma = for_gamma + pull * values;
    for_beta = for_beta + pull;

    ColumnTerms(team, args.gamma, true).merge(pull, Multiply{});
    const float level = args.rms ? 0.f : mean(pull), slope = mean(pull * values);
    pull = (pull + -level + values * -slope) * inverse;
    if (args.total_cotangent.data && real) {
      Rows(team, args.total_cotangent, row).template merge<true>(pull, Add{});
    }
    for_bias = for_bias + pull;
#pragma unroll
    for (int v = 0; v < Team::kVectors; ++v) {
      const unsigned slot = team.slot(v);
      if (exists && team.has(slot)) store_floats(args.gradient, team.index(slot) >> 3, pull[v]);
    }
    if (blockDim.z > 1) __syncthreads();  // The next row's team starts its turns anew.
  }

  const Team team({0, 0, args.width, args.width});
  const auto write = [&](int kind, const Values& sums) {
    float* start = args.sums + (int64_t{blockIdx.x} * 3 + kind) * args.width;
#pragma unroll
    for (int v = 0; v < Team::kVectors; ++v) {
      const unsigned slot = team.slot(v);
      store_column_sums<kThreads>(team.has(slot) ? start + team.column(slot) : nullptr, sums[v]);
    }
  };
  write(0, for_gamma), write(1, for_beta), write(2, for_bias);
}

}  // namespace

cudaError_t norm_backward(const NormBackwardArgs& args, cudaStream_t stream) {
  const Work work{.stretches = args.rows, .length = args.width, .same_sums = true};
  const bool launched =
      launch_teams<false, 2, kMostVectors>(work, [&]<class Team>(Team*, dim3, dim3 block) {
        norm_backward_kernel<Team><<<args.groups * args.parts, block, 0, stream>>>(args);
      });
  return launched ? cudaGetLastError() : cudaErrorInvalidValue;
}

}  // namespace jaxkern

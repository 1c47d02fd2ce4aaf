#include "common/row.cuh"
#include "norm/norm.h"

namespace jaxkern {
namespace {

template <class Team>
__global__ void __launch_bounds__(kMaxTeam, 2) norm_kernel(const NormArgs args) {
  const Team team(args.width);
  const int row = team.row();
  if (row >= args.rows || !args.real.any_in(row, row + 1)) return;

  const auto total = team.keep([&](int first) {
    auto values = team.read(args.x, row, first);
    if (args.skip.data) team.merge(values, args.skip, row, first, Add{});
    team.merge_vector(values, args.bias, first, Add{});
    return values;
  });
  if (args.residual.data && !args.post_norm) team.write(args.residual, total);

  // Measuring from the row's first value keeps the mean exact when it dwarfs the deviation.
  const float origin = args.rms ? 0.f : team.first_value(total);
  const auto shifted =
      team.keep([&](int first) { return total(first).map([&](float v) { return v - origin; }); });
  const float mean =
      args.rms ? 0.f : team.reduce(shifted, [](float v) { return v; }, Add{}) / args.width;
  const auto centred =
      team.keep([&](int first) { return shifted(first).map([&](float v) { return v - mean; }); });
  const float variance = team.reduce(centred, [](float v) { return v * v; }, Add{}) / args.width;
  const float square = variance + args.epsilon;
  const float inverse_deviation = square == 0.f ? 1.f : rsqrtf(square);

  const auto normed = team.keep([&](int first) {
    auto values = centred(first).map([&](float v) { return v * inverse_deviation; });
    team.merge_vector(values, args.gamma, first, Multiply{});
    team.merge_vector(values, args.beta, first, Add{});
    return values;
  });
  if (args.residual.data && args.post_norm) team.write(args.residual, normed);
  team.write(args.out, normed);
}

}  // namespace

cudaError_t skip_layer_norm(const NormArgs& args, cudaStream_t stream) {
  const bool aligned = aligned16(args.x.data, args.skip.data, args.bias.data, args.gamma.data,
                                 args.beta.data, args.out.data, args.residual.data);
  const RowShape shape{args.rows, args.width, aligned, /*reduces=*/true};
  return launch_teams(shape, [&]<class Team>(Team*, dim3 grid, dim3 block) {
    norm_kernel<Team><<<grid, block, 0, stream>>>(args);
  });
}

}  // namespace jaxkern

// The norm with groups, offsets or int4, and on rows that are too wide for a block.
#include "norm/kernel.cuh"

namespace jaxkern {
namespace {

struct Any {
  using In = General<FloatsAndCodes>;
  using Out = In;
  using Residual = In;
  static constexpr bool kInterleaves = true;
  static constexpr bool kSplits = true;
  static constexpr bool kAdds = true;
};

bool launch(const NormParams& args, Stream stream) {
  Work work = args.work();
  work.stretches *= args.moments.count.value();
  work.length = args.part_length;
  const bool ragged = args.width % kVector || cuts_groups(args.x.scales) ||
                      cuts_groups(args.skip.scales) || cuts_groups(args.out.scales) ||
                      cuts_groups(args.residual.scales);
  const auto start = norm_launcher<Any>(args, stream);
  return ragged ? launch_teams<true, 2>(work, start) : launch_teams<false, 2>(work, start);
}

}  // namespace

cudaError_t launch_any_norm(const NormParams& call, Stream stream) {
  NormParams args = call;
  args.pass = Pass::kOnly;
  args.part_length = args.width;
  if (launch(args, stream)) return cudaGetLastError();

  args.part_length = reduced_part_length(args.width);
  const int parts = ceil_div(args.width, args.part_length);
  if (int64_t{args.rows} * parts > kMaxExtent) return cudaErrorInvalidValue;
  const int teams = args.rows * parts;
  args.moments = args.moments.take(args.scratch, teams, parts);
  args.out_ranges = args.out_ranges.take(args.scratch, teams, parts);
  args.residual_ranges = args.residual_ranges.take(args.scratch, teams, parts);
  if (args.scratch.floats < 0) return cudaErrorInvalidValue;

  const auto run = [&](Pass pass) {
    args.pass = pass;
    launch(args, stream);
  };
  const auto join = [&](const auto& summaries) { summaries.join(teams, args.real, 1, stream); };
  run(Pass::kMoments);
  join(args.moments);
  const bool of_out = args.out.measured && !args.out.scales.grouped;
  const bool of_residual = args.residual.measured && !args.residual.scales.grouped;
  if (of_out || of_residual) run(Pass::kMeasure);
  if (of_out) join(args.out_ranges);
  if (of_residual) join(args.residual_ranges);
  run(Pass::kWrite);
  return cudaGetLastError();
}

}  // namespace jaxkern

#include "common/overlap.cuh"
#include "common/row/launch.cuh"
#include "common/row/writer.cuh"
#include "convert/convert.h"

namespace jaxkern {
namespace {

// A row has spans, and a span has parts, each of which is a team's stretch. A span is a measured
// group that the lanes of a warp do not hold, or else the whole row.
struct Params : ConvertArgs {
  Rounding rounding;
  int span;
  Divisor spans;
  int part_length;
  Parts<Range> parts;
  int teams;
  Pass pass;
};

// The forms that the kernel is compiled in.
struct Restores {
  using X = General<FloatsAndCodes>;
  using Out = Static<Floats>;
};

struct Quantizes {
  using X = Plain<Floats>;
  using Out = General<Codes>;
};

// This one also takes the groups that are measured in parts.
struct Rounds {
  using X = Plain<Floats>;
  using Out = General<FloatsAndCodes>;
};

template <class Team, class Form>
__global__ void __launch_bounds__(kMaxTeam, 2)
    convert_kernel(const __grid_constant__ Params args, Overlap overlap) {
  constexpr bool kRestores = std::is_same_v<Form, Restores>, kRounds = std::is_same_v<Form, Rounds>;
  overlap.wait_and_admit_next();
  const int number = team_number();
  if (number >= args.teams) return;
  const int span = args.parts.count.divide(number),
            row = kRestores ? span : args.spans.divide(span);
  if (!kRestores && !args.real.has(row)) return;
  const unsigned first = kRestores ? 0 : (span - row * args.spans.value()) * args.span;
  const unsigned begin = first + (number - span * args.parts.count.value()) * args.part_length;
  const unsigned end = min(min(begin + args.part_length, first + args.span), args.width);
  if (kRounds && begin >= end) {  // The last group of a row may be short of parts.
    if (args.pass == Pass::kMeasure) args.parts.mine() = {};
    return;
  }
  Team team({row, static_cast<int>(begin), static_cast<int>(end), args.width});

  int x_row = row;
  if (kRestores && args.ids) {
    const int64_t wanted = int64_t{args.ids[row]} - (args.offset ? *args.offset : 0);
    x_row = wanted >= 0 && wanted < args.table_rows ? wanted : -1;
  }
  const Reader<Team, typename Form::X, !kRestores> x(team, args.x, x_row);
  const Writer<Team, typename Form::Out, kRounds> out(team, args.out, args.rounding);
  const ColumnTerms premultiply(team, args.premultiply, !kRestores && args.premultiply.data);

  typename Team::Values values;
  if (kRestores && x_row < 0) {
    values = {};
  } else {
    x.template merge<true>(values, Replace{});
  }
  premultiply.merge(values, Multiply{});
  kRounds ? out.write_part(values, args.parts, args.pass) : out.write(values);
}

bool is_ragged(const ConvertArgs& args) {
  return args.width % kVector || cuts_groups(args.x.scales) || cuts_groups(args.out.scales);
}

// Returns false if no team holds a part.
template <class Form>
bool launch(const Params& args, Stream stream) {
  const Work work{args.teams, std::min(args.part_length, args.span), args.rounding.group_lanes};
  const auto start = [&]<class Team>(Team*, dim3 grid, dim3 block) {
    launch_kernel(convert_kernel<Team, Form>, {grid, block}, stream, args);
  };
  if (!is_ragged(args)) return launch_teams<false, 1, 2, 3, 4>(work, start);
  if constexpr (std::is_same_v<Form, Restores>) {
    return launch_teams<true, 2>(work, start);
  } else {
    return launch_teams<true, 2, 4>(work, start);
  }
}

// Returns false if there would be too many teams.
bool divide_spans(Params& args, int part_length) {
  args.part_length = part_length;
  args.parts.count = ceil_div(args.span, part_length);
  const int64_t teams = int64_t{args.rows} * args.spans.value() * args.parts.count.value();
  args.teams = teams;
  return teams <= INT32_MAX - kMaxTeam;
}

cudaError_t measure_in_parts(Params args, Stream stream) {
  if (!divide_spans(args, reduced_part_length(args.span))) return cudaErrorInvalidValue;
  args.parts = args.parts.take(args.scratch, args.teams, args.parts.count.value());
  if (args.scratch.floats < 0) return cudaErrorInvalidValue;
  args.pass = Pass::kMeasure;
  launch<Rounds>(args, stream);
  args.parts.join(args.teams, args.real, args.spans, stream);
  args.pass = Pass::kWrite;
  launch<Rounds>(args, stream);
  return cudaGetLastError();
}

}  // namespace

cudaError_t convert(const ConvertArgs& call, Stream stream) {
  if (call.rows == 0 || call.width == 0) return cudaSuccess;
  Params args{call, Rounding(call.out, call.codes, call.width)};
  const int lanes = args.rounding.group_lanes;
  const bool measures_spans = call.out.measured && !lanes;
  args.span = measures_spans ? std::min(call.out.scales.group.value(), call.width) : call.width;
  args.spans = ceil_div(call.width, args.span);
  // Where no team has to see a whole span, each takes as much as four warps hold.
  const int longest = is_ragged(call) ? 2048 - kVector : 4096;
  const int length =
      measures_spans ? args.span : part_length(args.span, longest, std::max(lanes, 1) * kVector);
  if (!divide_spans(args, length)) return cudaErrorInvalidValue;
  if (measures_spans && args.span < kVector && bit_width(call.out.dtype) == 8 &&
      !call.premultiply.data) {
    return quantize_small_groups(call, stream);
  }

  const bool launched = !is_code(args.codes)           ? launch<Restores>(args, stream)
                        : args.codes == args.out.dtype ? launch<Quantizes>(args, stream)
                                                       : launch<Rounds>(args, stream);
  return launched ? cudaGetLastError() : measure_in_parts(args, stream);
}

}  // namespace jaxkern

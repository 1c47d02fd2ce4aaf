// The norm's kernel, which each form compiles for its own kind of call.
#pragma once

#include "common/overlap.cuh"
#include "common/row/launch.cuh"
#include "common/row/writer.cuh"
#include "norm/deviation.cuh"
#include "norm/norm.h"

namespace jaxkern {

// Those of a stretch. Measuring from one of its values keeps the mean exact when it dwarfs the
// deviation. For RMSNorm, the origin and the mean are 0.
struct Moments {
  float origin;
  float mean;  // Less the origin.
  float variance;
  float count;

  __device__ Moments operator+(const Moments& other) const {
    const float apart = (other.origin - origin) + (other.mean - mean);
    const float theirs = other.count / (count + other.count), mine = count / (count + other.count);
    return {origin, mean + theirs * apart,
            mine * variance + theirs * other.variance + mine * theirs * apart * apart,
            count + other.count};
  }
};

struct NormParams : NormArgs {
  Rounding out_rounding;
  Rounding residual_rounding;
  int rows_ahead;  // How far a form that does not add prefetches.
  // These are for the form that splits rows.
  Pass pass;
  int part_length;
  Parts<Moments> moments;
  Parts<Range> out_ranges;
  Parts<Range> residual_ranges;

  Work work() const {
    // Only float32 is fine enough to show the order of a sum.
    const bool shows_order =
        out.dtype == DType::kF32 || (post_norm && residual.data && residual.dtype == DType::kF32);
    return {rows, width, std::max(out_rounding.group_lanes, residual_rounding.group_lanes),
            interleaved, shows_order};
  }
};

// The fewest registers with which the plain forms do not spill. Without a second matrix to read, it
// takes the further threads to fill the bus.
constexpr int norm_registers(int vectors, bool adds) {
  return vectors + adds <= 3 ? 64 : vectors + adds == 4 ? 80 : 128;
}

// A form names the kinds `In`, `Out` and `Residual`, and says whether it `kInterleaves`, `kSplits`
// rows into parts, and `kAdds`: takes a skip, a bias and a residual.
template <class Team, class Form>
__global__ void __maxnreg__(norm_registers(Team::kVectors, Form::kAdds))
    norm_kernel(const __grid_constant__ NormParams args, Overlap overlap) {
  overlap.wait_and_admit_next();
  const int number = team_number();
  const int row = Form::kSplits ? args.moments.count.divide(number) : number;
  if (row >= args.rows || !args.real.has(row)) return;
  const int begin =
      Form::kSplits ? (number - row * args.moments.count.value()) * args.part_length : 0;
  Team team({row, begin, Form::kSplits ? min(begin + args.part_length, args.width) : args.width,
             args.width});
  if (Form::kInterleaves && args.interleaved) team.interleave(args.real.period);
  const Pass pass = Form::kSplits ? args.pass : Pass::kOnly;
  const bool has_skip = Form::kAdds && args.skip.data,
             has_residual = Form::kAdds && args.residual.data;

  const Reader<Team, typename Form::In> x(team, args.x, row), skip(team, args.skip, row);
  Array<Packed, Team::kVectors> of_x = x.start(), of_skip;
  if (has_skip) of_skip = skip.start();
  if (const int later = row + args.rows_ahead;
      !Form::kAdds && later < args.rows && args.real.has(later)) {
    prefetch_row(team, args.x, later);
  }
  const Writer<Team, typename Form::Out> out(team, args.out, args.out_rounding);
  const Writer<Team, typename Form::Residual> residual(team, args.residual, args.residual_rounding);
  const ColumnTerms bias(team, args.bias, Form::kAdds && args.bias.data),
      gamma(team, args.gamma, true);
  const ColumnTerms beta(team, args.beta, args.beta.data);
  const ColumnTerms premultiply(team, args.premultiply, args.premultiply.data);

  typename Team::Values values;
  const auto write = [&](const auto& writer, const Parts<Range>& ranges) {
    Form::kSplits ? writer.write_part(values, ranges, pass) : writer.write(values);
  };
  x.merge(values, of_x, Replace{});
  if (has_skip) skip.merge(values, of_skip, Add{});
  bias.merge(values, Add{});
  if (has_residual && !args.post_norm && pass != Pass::kMoments) {
    write(residual, args.residual_ranges);
  }

  Moments moments{.count = static_cast<float>(team.end - begin)};
  if (pass == Pass::kOnly || pass == Pass::kMoments) {
    const float share = __fdividef(1.f, moments.count);
    if (!args.rms) {
      moments.origin = team.first_value(values);
      values = values + -moments.origin;
      moments.mean = team.sum(values, [](float v) { return v; }) * share;
      values = values + -moments.mean;
    }
    moments.variance = team.sum(values, [](float v) { return v * v; }) * share;
  } else {
    moments = args.moments.whole();
    values = values + -moments.origin + -moments.mean;
  }
  if (pass == Pass::kMoments) {
    if (team.member() == 0) args.moments.mine() = moments;
    return;
  }

  values = values * inverse_deviation(moments.variance, args.epsilon);
  gamma.merge(values, Multiply{});
  beta.merge(values, Add{});
  if (has_residual && args.post_norm) write(residual, args.residual_ranges);
  premultiply.merge(values, Multiply{});
  write(out, args.out_ranges);
}

template <class Form>
auto norm_launcher(const NormParams& args, Stream stream) {
  return [&args, stream]<class Team>(Team*, dim3 grid, dim3 block) {
    launch_kernel(norm_kernel<Team, Form>, {grid, block}, stream, args);
  };
}

// TensorRT's op and its like. Returns false for any other call.
bool launch_int8_norm(const NormParams& args, Stream stream);

// The slower forms, which compile on their own. They take every call.
cudaError_t launch_any_norm(const NormParams& args, Stream stream);

}  // namespace jaxkern

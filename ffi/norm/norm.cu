// The norm's usual forms, and the choice among all of them.
#include "norm/kernel.cuh"

namespace jaxkern {
namespace {

constexpr int kAheadBits = 8 << 22;  // 4 MiB. Twice as much is up to 10% slower on an H100.

// For little work, where the time goes into fetching instructions.
struct Bfloat16 {
  using In = Plain<DTypes<DType::kBF16>>;
  using Out = Plain<FloatsAndBytes>;
  using Residual = In;
  static constexpr bool kInterleaves = false;
  static constexpr bool kSplits = false;
  static constexpr bool kAdds = true;
};

struct AnyPlain {
  using In = Plain<FloatsAndBytes>;
  using Out = In;
  using Residual = In;
  static constexpr bool kInterleaves = true;
  static constexpr bool kSplits = false;
  static constexpr bool kAdds = true;
};

// A norm of one matrix.
struct Alone : AnyPlain {
  static constexpr bool kInterleaves = false;
  static constexpr bool kAdds = false;
};

template <class Form, bool kRagged, int... kVectors>
bool launch_form(const NormParams& args, Stream stream) {
  return Form::In::takes(args.x) && Form::In::takes(args.skip) && Form::Out::takes(args.out) &&
         Form::Residual::takes(args.residual) && (Form::kInterleaves || !args.interleaved) &&
         (Form::kAdds || !(args.skip.data || args.bias.data || args.residual.data)) &&
         (kRagged || args.width % kVector == 0) &&
         launch_teams<kRagged, kVectors...>(args.work(), norm_launcher<Form>(args, stream));
}

bool measurable(const Sink& sink, const Rounding& rounding) {
  return !sink.measured || !sink.scales.grouped || rounding.group_lanes;
}

}  // namespace

cudaError_t skip_layer_norm(const NormArgs& call, Stream stream) {
  if (call.rows == 0 || call.width == 0) return cudaSuccess;
  const NormParams args{call, Rounding(call.out, call.out.dtype, call.width),
                        Rounding(call.residual, call.residual.dtype, call.width),
                        ceil_div<int>(kAheadBits / bit_width(call.x.dtype), call.width)};
  if (!measurable(args.out, args.out_rounding) ||
      !measurable(args.residual, args.residual_rounding)) {
    return cudaErrorInvalidValue;
  }
  const bool launched = launch_int8_norm(args, stream) ||
                        (is_little(args.work()) && launch_form<Bfloat16, false, 1>(args, stream)) ||
                        launch_form<Alone, false, 1, 2, 3, 4>(args, stream) ||
                        launch_form<AnyPlain, false, 1, 2, 3, 4>(args, stream) ||
                        launch_form<AnyPlain, true, 2>(args, stream);
  return launched ? cudaGetLastError() : launch_any_norm(args, stream);
}

}  // namespace jaxkern

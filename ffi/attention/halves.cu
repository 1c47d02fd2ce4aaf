// The portable kernel's shapes for 16-bit inputs.
#include "attention/portable.cuh"

namespace jaxkern {
namespace {

template <class Math>
cudaError_t launch(const AttentionArgs& args, Stream stream) {
  // Many short sequences are bound by latency, so a multiprocessor takes many at once.
  if (args.queries <= 32 && args.keys <= 32) {
    if (args.head_dim <= 32) return launch_attention<Math, 32, 1, 16, 20, 1>(args, stream);
    if (args.head_dim <= 64) return launch_attention<Math, 64, 1, 16, 16, 1>(args, stream);
    if (args.head_dim <= 128) return launch_attention<Math, 128, 1, 16, 8, 1>(args, stream);
  }
  if (args.head_dim <= 32) return launch_attention<Math, 32, 1, 64, 4>(args, stream);
  if (args.head_dim <= 64) return launch_attention<Math, 64, 1, 64, 4>(args, stream);
  if (args.head_dim <= 128) return launch_attention<Math, 128, 1, 64, 2>(args, stream);
  return launch_attention<Math, 256, 1, 16, 2>(args, stream);
}

}  // namespace

cudaError_t attention_on_halves(const AttentionArgs& args, Stream stream) {
  return args.dtype == DType::kBF16 ? launch<Halves<DType::kBF16>>(args, stream)
                                    : launch<Halves<DType::kF16>>(args, stream);
}

}  // namespace jaxkern

// The portable kernel's shapes for float32 inputs.
#include "attention/portable.cuh"

namespace jaxkern {

cudaError_t attention_on_floats(const AttentionArgs& args, Stream stream) {
  if (args.full_precision) {
    if (args.head_dim <= 32) return launch_attention<SplitFloats, 32, 1, 32, 3>(args, stream);
    if (args.head_dim <= 64) return launch_attention<SplitFloats, 64, 1, 32, 2>(args, stream);
    return launch_attention<SplitFloats, 128, 1, 16, 2>(args, stream);
  }
  if (args.head_dim <= 32) return launch_attention<Tf32, 32, 1, 64, 4>(args, stream);
  if (args.head_dim <= 64) return launch_attention<Tf32, 64, 2, 32, 3>(args, stream);
  return launch_attention<Tf32, 128, 1, 16, 3>(args, stream);
}

}  // namespace jaxkern

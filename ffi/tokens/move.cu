// Copies tokens between a sequence and its part, as bytes, in the widest unit that divides a token.
#include <algorithm>

#include "tokens/tokens.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;

struct Params : MoveArgs {
  int tokens;  // In the part.
  Divisor per_sequence;
  int32_t* last_writers;  // For each token of the whole, the last token of the part that names it.
  int units;              // In a token,
  Divisor threads;        // and how many threads share them.

  // Where a token of the part lies in the whole, or -1.
  __device__ int64_t place(int token) const {
    const unsigned index = __ldg(indices + token);
    return index < length ? int64_t{per_sequence.divide(token)} * length + index : -1;
  }
};

__global__ void find_last_writers(const Params args) {
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token >= args.tokens) return;
  const int64_t place = args.place(token);
  if (place >= 0) atomicMax(args.last_writers + place, token);
}

// Neighbouring threads share a token, and each moves up to kAtOnce of its units.
template <class Unit, int kAtOnce, bool kGathers>
__global__ void __launch_bounds__(kThreads) move_kernel(const Params args) {
  const int threads = args.threads.value();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = thread <= INT32_MAX ? args.threads.divide(thread) : thread / threads;
  if (token >= args.tokens) return;
  const int64_t place = args.place(token);
  if (!kGathers && (place < 0 || args.last_writers[place] != token)) return;

  const int first = thread - token * threads, left = args.units - first;
  Unit* part = static_cast<Unit*>(args.part) + token * args.units + first;
  Unit* whole = static_cast<Unit*>(args.whole) + place * args.units + first;
  Unit held[kAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    if (place >= 0 && i * threads < left) held[i] = __ldg((kGathers ? whole : part) + i * threads);
  }
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    if (i * threads < left) (kGathers ? part : whole)[i * threads] = held[i];
  }
}

template <bool kGathers, class Unit, class... Narrower>
cudaError_t launch(Params args, cudaStream_t stream) {
  if constexpr (sizeof...(Narrower) > 0) {
    if (args.token_bytes % sizeof(Unit)) return launch<kGathers, Narrower...>(args, stream);
  }
  constexpr int kAtOnce = sizeof(Unit) >= 8 ? 4 : 16, kInSector = 32 / sizeof(Unit);
  args.units = args.token_bytes / sizeof(Unit);
  args.threads = std::min(args.units, ceil_div(args.units, kAtOnce * kInSector) * kInSector);
  const int64_t blocks = ceil_div<int64_t>(int64_t{args.tokens} * args.threads.value(), kThreads);
  move_kernel<Unit, kAtOnce, kGathers><<<blocks, kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

template <bool kGathers>
cudaError_t move(const MoveArgs& call, int32_t* scratch, cudaStream_t stream) {
  const int tokens = call.sequences * call.keep;
  if (tokens == 0 || call.token_bytes == 0) return cudaSuccess;
  const Params args{call, tokens, call.keep, scratch};
  if constexpr (!kGathers) {
    const size_t bytes = sizeof(int32_t) * call.sequences * call.length;
    if (bytes == 0) return cudaSuccess;
    const cudaError_t status = cudaMemsetAsync(scratch, 0, bytes, stream);
    if (status != cudaSuccess) return status;
    find_last_writers<<<ceil_div(tokens, kThreads), kThreads, 0, stream>>>(args);
  }
  return launch<kGathers, uint4, uint2, uint32_t, uint16_t, uint8_t>(args, stream);
}

}  // namespace

cudaError_t gather_tokens(const MoveArgs& args, cudaStream_t stream) {
  return move<true>(args, nullptr, stream);
}

cudaError_t scatter_tokens(const MoveArgs& args, int32_t* scratch, cudaStream_t stream) {
  return move<false>(args, scratch, stream);
}

}  // namespace jaxkern

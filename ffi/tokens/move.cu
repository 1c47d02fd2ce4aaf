// Copies tokens between a sequence and its part, as bytes, in the widest unit that divides a token.
#include <algorithm>

#include "tokens/tokens.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;
// With at most this many tokens in a part, each looks for a later one with its index by itself.
constexpr int kFewTokens = 32;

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

  __device__ __forceinline__ bool is_last_writer(int token, int64_t place) const {
    if (keep > kFewTokens) return last_writers[place] == token;
    const int index = __ldg(indices + token), last = (per_sequence.divide(token) + 1) * keep - 1;
    bool is_last = true;
#pragma unroll 1
    for (int first = token + 1; first <= last; first += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) is_last &= __ldg(indices + min(first + i, last)) != index;
    }
    return is_last;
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
  const int64_t token = args.threads.divide_wide(thread);
  if (token >= args.tokens) return;
  const int64_t place = args.place(token);
  if (!kGathers && (place < 0 || !args.is_last_writer(token, place))) return;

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
  const bool is_little = int64_t{args.tokens} * args.units <= kFillingThreads;
  const int sharers = ceil_div(args.units, kAtOnce * kInSector) * kInSector;
  args.threads = is_little ? args.units : std::min(args.units, sharers);
  const int64_t blocks = ceil_div<int64_t>(int64_t{args.tokens} * args.threads.value(), kThreads);
  const auto kernel =
      is_little ? move_kernel<Unit, 1, kGathers> : move_kernel<Unit, kAtOnce, kGathers>;
  kernel<<<blocks, kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

template <bool kGathers>
cudaError_t move(const MoveArgs& call, int32_t* scratch, cudaStream_t stream) {
  const int tokens = call.sequences * call.keep;
  if (tokens == 0 || call.token_bytes == 0) return cudaSuccess;
  const Params args{call, tokens, call.keep, scratch};
  if (!kGathers && call.keep > kFewTokens) {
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

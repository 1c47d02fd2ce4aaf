// The norm from int8 to int8 with static scales, which is TensorRT's op.
//
// With only four bytes to move for a value, the general kernel is bound by its instructions. This
// one takes the statistics from five integer sums of the codes, which dp4a adds four at a time.
// They are exact, so one pass and one barrier are enough, and the row stays packed in registers.
#include "norm/kernel.cuh"

namespace jaxkern {
namespace {

constexpr DType kCodes = DType::kI8;

struct Statistics {
  float mean;
  float inverse_deviation;
};

enum { kX, kSkip, kXX, kXSkip, kSkipSkip, kSums };

// Of x * a + skip * b.
__device__ __forceinline__ Statistics statistics(const Array<int, kSums>& sums, float a, float b,
                                                 double share, const NormArgs& args) {
  const double n = args.width, x = args.rms ? 0 : sums[kX], skip = args.rms ? 0 : sums[kSkip];
  const double xx = n * sums[kXX] - x * x, xs = n * sums[kXSkip] - x * skip;
  const double ss = n * sums[kSkipSkip] - skip * skip;
  const double of_x = a * share, of_skip = b * share;
  const float variance = of_x * (of_x * xx + 2 * of_skip * xs) + of_skip * of_skip * ss;
  // The mean is rounded as a value is, so that it equals those of a constant row.
  const float mean = fmaf(static_cast<float>(skip * share), b, static_cast<float>(x * share) * a);
  return {mean, inverse_deviation(Max{}(variance, 0.f), args.epsilon)};
}

// A block of interleaved rows reads only 256 bytes of each slab, which DRAM serves slowly, and its
// loads pause while it computes. So blocks call later rows into L2: each run of 8 blocks shares
// out the slabs of as many rows, and so reads long pieces.
__device__ __forceinline__ void prefetch_later_rows(const NormArgs& args, int ahead,
                                                    const Divisor& run) {
  const int rows = run.value(), first = run.divide(blockIdx.x * blockDim.y) * rows;
  const int share = (blockIdx.x * blockDim.y - first) * (args.width / kSlab) / 2;
  const int period = args.real.period.value(), matrix = args.real.period.divide(first) * period;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  // L2 fetches two rows of a slab at once.
#pragma unroll 1
  for (int pair = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
       pair < blockDim.y * (args.width / kSlab) / 2; pair += threads) {
    const int slab = run.divide(2 * (share + pair));
    const int row = first - matrix + ahead + 2 * (share + pair) - slab * rows;
    if (row >= period) continue;
    const int64_t index = int64_t{matrix} * args.width + (int64_t{slab} * period + row) * kSlab;
    for (const void* data : {args.x.data, args.skip.data}) {
      if (data) prefetch_to_l2(data, index);
    }
  }
}

// T is the dtype of gamma and beta, `share` is 1 / width, and `ahead` rows make a MiB.
template <class Team, DType T>
__global__ void __launch_bounds__(kMaxTeam, 2)
    int8_norm_kernel(const __grid_constant__ NormArgs args, double share, int ahead, Divisor run) {
  constexpr int kVectors = Team::kVectors;
  const int row = team_number();
  if (row >= args.rows || !args.real.has(row)) return;
  Team team({row, 0, args.width, args.width});
  if (args.interleaved) team.interleave(args.real.period);

  // A vector beyond the row reads as zeros, and so does a missing operand.
  const auto load_codes = [&](const Source& source) {
    Array<Packed, kVectors> codes = {};
    if (!source.data) return codes;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const unsigned slot = team.slot(v);
      if (team.has(slot)) load<kCodes>(codes[v], team.template address<kCodes>(source.data, slot));
    }
    return codes;
  };
  Packed gamma, beta;
  const auto load_terms = [&](unsigned slot) {
    load<T>(gamma, vector_at<T>(args.gamma.data, slot));
    load<T>(beta, vector_at<T>(args.beta.data ? args.beta.data : args.gamma.data, slot));
  };
  const auto x = load_codes(args.x), skip = load_codes(args.skip);
  if (kVectors > 1 && args.interleaved) prefetch_later_rows(args, ahead, run);
  const float a = args.x.scales.of(row), b = args.skip.scales.of(row);
  const float out_scale = args.out.scales.of(row), residual_scale = args.residual.scales.of(row);
  if (kVectors == 1 && team.has(team.slot(0))) load_terms(team.slot(0));

  Array<int, kSums> sums = {};
#pragma unroll
  for (int i = 0; i < 2 * kVectors; ++i) {
    const int of_x = x[i / 2].words[i % 2], of_skip = skip[i / 2].words[i % 2], ones = 0x01010101;
    sums[kX] = __dp4a(of_x, ones, sums[kX]);
    sums[kSkip] = __dp4a(of_skip, ones, sums[kSkip]);
    sums[kXX] = __dp4a(of_x, of_x, sums[kXX]);
    sums[kXSkip] = __dp4a(of_x, of_skip, sums[kXSkip]);
    sums[kSkipSkip] = __dp4a(of_skip, of_skip, sums[kSkipSkip]);
  }
  team.sum_once(sums);
  const auto [mean, inverse] = statistics(sums, a, b, share, args);
  const uint32_t beta_mask = opaque(args.beta.data ? ~0u : 0u);
  const float out_factor = reciprocal(out_scale), residual_factor = reciprocal(residual_scale);

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const unsigned slot = opaque(team.slot(v));
    if (!team.has(slot)) return;
    if (kVectors > 1) load_terms(slot);
    const Vector of_x = decode<kCodes>(x[v]), of_skip = decode<kCodes>(skip[v]);
    const Vector total = Vector::of([&](int i) { return fmaf(of_skip[i], b, of_x[i] * a); });
    for (uint32_t& word : beta.words) word &= beta_mask;
    const Vector normed = (total + -mean) * inverse * decode<T>(gamma) + decode<T>(beta);

    const auto write = [&](const Sink& sink, const Vector& scaled) {
      store<kCodes>(team.template address<kCodes>(sink.data, slot), encode<kCodes>(scaled));
    };
    write(args.out, normed * out_factor);
    if (args.post_norm) {
      write(args.residual, normed * residual_factor);
    } else {
      write(args.residual, total * residual_factor);
    }
  }
}

template <DType T>
bool launch(const NormParams& args, Stream stream) {
  const auto start = [&]<class Team>(Team*, dim3 grid, dim3 block) {
    int8_norm_kernel<Team, T><<<grid, block, 0, stream>>>(
        args, 1. / args.width, (1 << 20) / args.width / 8 * 8, Divisor(8 * block.y));
  };
  // Small teams let a block take more rows, which lengthens its runs in the interleaved layout.
  return (!args.interleaved && launch_teams<false, 1, 2, 3, 4>(args.work(), start)) ||
         launch_teams<false, 1, 2, 3, 4, 6, 8>(args.work(), start);
}

}  // namespace

bool launch_int8_norm(const NormParams& args, Stream stream) {
  using In = Plain<DTypes<kCodes>>;
  using Out = Static<DTypes<kCodes>>;
  const DType terms = args.gamma.dtype;
  if (!In::takes(args.x) || !In::takes(args.skip) || !Out::takes(args.out) || !args.residual.data ||
      !Out::takes(args.residual) || args.bias.data || args.premultiply.data ||
      (args.beta.data && args.beta.dtype != terms) || args.width % kVector) {
    return false;
  }
  if (terms == DType::kF32) return launch<DType::kF32>(args, stream);
  return terms == DType::kF16 ? launch<DType::kF16>(args, stream)
                              : launch<DType::kBF16>(args, stream);
}

}  // namespace jaxkern

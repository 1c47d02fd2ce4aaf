// `linear_skip_layer_norm` on Hopper: a cluster's tiles lie side by side and hold whole rows.
//
// A block always has the same columns. The four lanes that share some rows each answer for one of
// them in the exchange with the other blocks.
#pragma once

#include "common/hopper/staging.cuh"
#include "common/row/grid.cuh"
#include "linear/hopper/exchange.cuh"
#include "linear/hopper/launch.cuh"
#include "norm/deviation.cuh"

namespace jaxkern::hopper {

template <class Values>
class NormalizedOutput : public PlainTiles {
 public:
  static constexpr bool kHoldsRows = true;
  static constexpr int kColumns = Values::kColumns;
  static constexpr int kMaxCluster = kColumns == 64 ? 16 : 8;
  using Boxes = Staging<Values, 4096>;
  using PerRow = typename Values::PerRow;

  struct Result {
    CUtensorMap map;
    GridRule rule;
  };

  struct Params {
    CUtensorMap skip;
    Result results[2];
    NormStage norm;
    int cluster;
    bool hurries;  // Whether the main loop is too short to hide the wait for the skip.

    __device__ const Sink& sink(int result) const { return result == 0 ? norm.residual : norm.out; }
  };

  struct Shared {
    typename Boxes::Memory staging[kConsumerWarps];
    alignas(16) Affine gamma_and_beta[kColumns];
    alignas(16) Affine premultiply[kColumns];
    float static_scales[2];
    typename Boxes::Arrivals arrivals[kConsumerWarps];
    typename Exchange<kMaxCluster>::Mailbox mailboxes[kConsumerWarps];
  };

  static cudaError_t describe(Params& params, const Product& product, const NormStage& norm,
                              int cluster) {
    if (cluster != ceil_div(product.columns, kColumns) || cluster > kMaxCluster) {
      return cudaErrorInvalidConfiguration;
    }
    params.norm = norm;
    params.cluster = cluster;
    params.hurries = product.depth * byte_width(product.x.dtype) <= 1024;
    const auto matrix = [&](CUtensorMap& map, const auto& operand) {
      return describe_boxes(map, operand.data, operand.dtype, product.rows, product.columns);
    };
    const auto result = [&](Result& result, const Sink& sink) {
      result.rule = GridRule(sink.dtype, sink);
      return matrix(result.map, sink);
    };
    return first_error({matrix(params.skip, norm.skip), result(params.results[0], norm.residual),
                        result(params.results[1], norm.out)});
  }

  __device__ static void set_up(const Params& params, Shared& shared, int warp) {
    shared.arrivals[warp].init();
    shared.mailboxes[warp].init(params.cluster);
    if (warp < 2 && params.sink(warp).data) {
      cute::prefetch_tma_descriptor(&params.results[warp].map);
    }
  }

  __device__ static void prefetch(const Product&, const Params& params) {
    const NormStage& norm = params.norm;
    for (const Source* vector : {&norm.gamma, &norm.beta})
      prefetch_share<2 * kWarpgroup>(vector->data, vector->bytes);
  }

  __device__ NormalizedOutput(const Product& product, const Params& params, Shared& shared,
                              int warp)
      : product_(product),
        params_(params),
        shared_(shared),
        boxes_(shared.staging[warp]),
        arrivals_(shared.arrivals[warp]),
        exchange_(shared.mailboxes[warp], params.cluster) {
    const int mine = warp * 32 + threadIdx.x % 32;
    if (mine < kColumns) {
      const int column = min(block() * kColumns + mine, product.columns - 1);
      const NormStage& norm = params.norm;
      const uint32_t gamma = load_float_bits(norm.gamma, column);
      const uint32_t beta = load_float_bits(norm.beta, column);
      const uint32_t premultiply = load_float_bits(norm.premultiply, column);
      shared.gamma_and_beta[mine] = {decode_float(norm.gamma.dtype, gamma),
                                     decode_float(norm.beta.dtype, beta)};
      shared.premultiply[mine] = {decode_float(norm.premultiply.dtype, premultiply), 0.f};
    } else if (const int i = 2 * kWarpgroup - 1 - mine; i < 2 && !params.sink(i).measured) {
      shared.static_scales[i] = params.sink(i).scales.of(0);
    }
    NamedBarrier::sync(2 * kWarpgroup, kBothConsumers);
  }

  // A small tile is chosen for its latency.
  __device__ __forceinline__ void prepare(int row, int column) {
    if (Values::kSlabs == 1) request_skip(row, column);
  }

  template <class Sums>
  __device__ __forceinline__ Values take(const Sums& sums, int row, int column) {
    if (Values::kSlabs > 1) request_skip(row, column);
    return sums.values();
  }

  __device__ __forceinline__ void request_skip(int row, int column) {
    const Source& skip = params_.norm.skip;
    if (!skip.data) return;
    boxes_.request(arrivals_, params_.skip, skip.dtype, row, column, params_.hurries);
  }

  __device__ __forceinline__ void finish(Values& values, int row, int column) {
    const NormStage& norm = params_.norm;
    if (norm.skip.data) add_skip(values, row, column);
    // A loop, so that the code of each step is there once.
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      if (i == !norm.post_norm) normalize(values);
      if (i == 1 && norm.premultiply.data) values.apply(shared_.premultiply);
      if (params_.sink(i).data) write(values, i, row, column);
    }
  }

  __device__ void drain() const { boxes_.drain(), exchange_.drain(); }

 private:
  __device__ static int block() { return blockIdx.x; }

  __device__ int width_of(int block) const {
    return min(kColumns, product_.columns - block * kColumns);
  }

  __device__ __forceinline__ PerRow scales_of(const Scales& scales, int row) const {
    return PerRow::of(
        [&](int r) { return scales.of(min(row + Values::row(r), product_.rows - 1)); });
  }

  // The row that this lane answers for.
  __device__ static int my_row() { return threadIdx.x % Values::kRows; }

  // From what each lane has for that row, to what it needs for all of its rows.
  __device__ __forceinline__ static PerRow spread(float mine) {
    return PerRow::of([&](int r) { return __shfl_sync(~0u, mine, r, 4); });
  }

  // Zeroes the values beyond the end of the row.
  __device__ __forceinline__ void clip(Values& values) const {
    if (width_of(block()) == kColumns) return;
    const int width = opaque(width_of(block()));  // Keeps the selects inside the branch.
#pragma unroll
    for (int i = 2; i < Values::kEach; ++i) {
#pragma unroll
      for (int r = 0; r < Values::kRows; ++r) values(r, i) = i / 2 * 8 < width ? values(r, i) : 0;
    }
  }

  // Joins the parts of the four lanes, and returns the result for this lane's row.
  template <class Op>
  __device__ __forceinline__ static float join(PerRow parts, Op op) {
    // Each step halves the rows that a lane keeps.
    const auto step = [&](float even, float odd, int distance) {
      const bool upper = threadIdx.x & distance;
      return op(upper ? odd : even, __shfl_xor_sync(~0u, upper ? even : odd, distance));
    };
    const float first = step(parts[0], parts[1], 1);
    if constexpr (Values::kRows == 2) {
      return step(first, first, 2);
    } else {
      return step(first, step(parts[2], parts[3], 1), 2);
    }
  }

  __device__ __forceinline__ void add_skip(Values& values, int row, int column) {
    const Source& skip = params_.norm.skip;
    FloatsAndBytes::with(skip.dtype, [&](auto tag) {
      constexpr DType T = decltype(tag)::value;
      const PerRow scales = is_code(T) ? scales_of(skip.scales, row) : PerRow{};
      boxes_.template read<T>(values, arrivals_, params_.skip, row, column,
                              [&](float value, float read, int r) {
                                return value + (is_code(T) ? read * scales[r] : read);
                              });
    });
  }

  __device__ __forceinline__ void normalize(Values& values) {
    // Measuring from the mean of four of its values keeps a row's variance exact when the mean
    // dwarfs the deviation, with no second pass.
    const bool centres = !params_.norm.rms;
    const float origin =
        centres ? join(PerRow::of([&](int r) { return values(r, 0) / 4; }), Add{}) : 0.f;
    const PerRow origins = spread(origin);
    values.each([&](float& value, int r) { value -= origins[r]; });
    clip(values);
    PerRow sums{}, sums_of_squares{};
    values.each([&](float& value, int r) {
      sums[r] += value;
      sums_of_squares[r] += value * value;
    });
    const float sum = centres ? join(sums, Add{}) : 0.f;
    const float mean = sum * reciprocal<true>(width_of(block()));
    const float squares = join(sums_of_squares, Add{}) - sum * mean;

    float lift, factor;
    exchange_.share({origin + mean, squares}, [&](auto from) {
      const float first = from(0).x, share = reciprocal<true>(product_.columns);
      float beyond_first = 0.f, variance = 0.f;
#pragma unroll 4
      for (int b = 0; b < params_.cluster; ++b) {
        const float apart = from(b).x - first, weight = width_of(b) * share;
        beyond_first += apart * weight;
        variance += from(b).y * share + apart * apart * weight;
      }
      // The first block holds at least 1/16 of the row, so little cancels here.
      factor = inverse_deviation(variance - beyond_first * beyond_first, params_.norm.epsilon);
      lift = (origin - first - beyond_first) * factor;
    });
    const PerRow factors = spread(factor), lifts = spread(lift);
    values.each([&](float& value, int r) { value = value * factors[r] + lifts[r]; });
    values.apply(shared_.gamma_and_beta);
  }

  __device__ __forceinline__ void write(Values& values, int index, int row, int column) {
    const Result& result = params_.results[index];
    const Sink& sink = params_.sink(index);
    const int mine = row + Values::row(my_row());
    float scale;
    if (sink.measured) {
      clip(values);
      PerRow largest{};
      values.each([&](float& value, int r) { largest[r] = Max{}(largest[r], fabsf(value)); });
      Range range{.high = join(largest, Max{})};
      exchange_.share({range.high}, [&](auto from) {
#pragma unroll 4
        for (int b = 0; b < params_.cluster; ++b) range.high = Max{}(range.high, from(b).x);
      });
      scale = result.rule.template fit<true>(range).scale;
      if (block() == 0 && threadIdx.x % 4 < Values::kRows && mine < product_.rows) {
        sink.scales.scale[mine] = scale;
      }
    } else {
      scale = sink.scales.row_stride ? sink.scales.of(min(mine, product_.rows - 1))
                                     : shared_.static_scales[index];
    }
    store_rounded(sink.dtype, spread(reciprocal(scale)), [&](auto tag, auto round) {
      boxes_.template write<decltype(tag)::value>(values, result.map, row, column, round);
    });
  }

  const Product& product_;
  const Params& params_;
  Shared& shared_;
  Boxes boxes_;
  typename Boxes::Arrivals& arrivals_;
  Exchange<kMaxCluster> exchange_;
};

template <DType kInput>
cudaError_t linear_skip_layer_norm(const Product& product, const NormStage& norm,
                                   const Tiling& tiling, Stream stream) {
  return launch_tiling<kInput, NormalizedOutput>(product, norm, tiling, stream);
}

}  // namespace jaxkern::hopper

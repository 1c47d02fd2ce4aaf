// `linear_skip_layer_norm` for a few rows.
//
// No cluster is large enough to read the weight quickly, so all blocks meet at one barrier instead.
// Beyond those that multiply there is one for each row, which prepares the norm in the meantime.
#include <cooperative_groups.h>

#include "common/row/writer.cuh"
#include "linear/few_rows/product.cuh"
#include "norm/deviation.cuh"

namespace jaxkern::few_rows {
namespace {

using Row = Team<2, false>;
using Kind = Plain<FloatsAndBytes>;

struct Params {
  Product product;
  int across;  // The grid's rows of blocks that multiply.
  float* sums;
  NormStage norm;
  Rounding out_rounding;
  Rounding residual_rounding;
};

__device__ __forceinline__ float mean(const Vector& v) {
  return (((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]))) / kVector;
}

// Past L1, since other blocks of this kernel have written it.
__device__ __forceinline__ Vector read_sums(const float* address) {
  const float4 low = __ldcg(reinterpret_cast<const float4*>(address));
  const float4 high = __ldcg(reinterpret_cast<const float4*>(address) + 1);
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

// Two sums with one barrier, where Team::reduce would take two. It may be called once.
__device__ __forceinline__ float2 sum_across_block(float2 terms) {
  __shared__ float2 of_warp[32];
  Array<float, 1> x{terms.x}, y{terms.y};
  across_lanes(x, 32, Add{}), across_lanes(y, 32, Add{});
  if (threadIdx.x == 0) of_warp[threadIdx.z] = {x[0], y[0]};
  __syncthreads();
  float2 sums{};
#pragma unroll 3
  for (unsigned warp = 0; warp < blockDim.z; ++warp) {
    sums = {sums.x + of_warp[warp].x, sums.y + of_warp[warp].y};
  }
  return sums;
}

// Unlike the norm's own kernel, this leaves as little as it can until after `wait`.
template <class Wait>
__device__ __forceinline__ void normalize(const Params& params, int row, Wait wait) {
  const NormStage& norm = params.norm;
  const int width = params.product.columns;
  Row team({row, 0, width, width});
  const Writer<Row, Kind> out(team, norm.out, params.out_rounding);
  const Writer<Row, Kind> residual(team, norm.residual, params.residual_rounding);
  const Reader<Row, Kind> skip(team, norm.skip, row);
  const Reader<Row, Plain<Floats>, false> gamma(team, norm.gamma, 0), beta(team, norm.beta, 0);
  Array<Packed, Row::kVectors> of_skip, of_gamma = gamma.start(), of_beta;
  if (norm.skip.data) of_skip = skip.start();
  if (norm.beta.data) of_beta = beta.start();
  Row::Values values{}, gammas, betas{};
  gamma.merge(gammas, of_gamma, Replace{});
  if (norm.skip.data) skip.merge(values, of_skip, Replace{});
  if (norm.beta.data) beta.merge(betas, of_beta, Replace{});
  // Measuring from the mean of its first vector keeps the row's variance exact when the mean dwarfs
  // the deviation, with no second pass.
  float origin = team.first_value({Vector{mean(values[0])}});
  const float share = opaque(reciprocal<true>(width));
  const float* sums = params.sums + int64_t{row} * width;

  wait();
  origin = norm.rms ? 0.f : origin + mean(read_sums(sums));
  values = values + Row::Values::of([&](int v) {
             return read_sums(sums + (team.has(team.slot(v)) ? team.column(team.slot(v)) : 0));
           });
  float2 moments{};
  team.visit(values + -origin,
             [&](float value) { moments.x += value, moments.y += value * value; });
  moments = sum_across_block(moments);
  if (norm.residual.data && !norm.post_norm) residual.write(values);
  const float shift = norm.rms ? 0.f : moments.x * share;
  const float factor = inverse_deviation(moments.y * share - shift * shift, norm.epsilon);
  values = (values + -origin + -shift) * factor * gammas + betas;
  if (norm.residual.data && norm.post_norm) residual.write(values);
  ColumnTerms(team, norm.premultiply, norm.premultiply.data).merge(values, Multiply{});
  out.write(values);
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kMaxThreads, 2)
    linear_norm_kernel(const __grid_constant__ Params params) {
  const Product& product = params.product;
  const int row = (static_cast<int>(blockIdx.y) - params.across) * gridDim.x + blockIdx.x;
  if (row < 0) {
    const auto store = [&](const Pair& pair, int row, int column) {
      float* address = params.sums + int64_t{row} * product.columns + column;
      *reinterpret_cast<float2*>(address) = {pair.at[0][0], pair.at[0][1]};
    };
    Tile::compute(product, [] {}, store);
  }
  const auto grid = cooperative_groups::this_grid();
  auto arrival = grid.barrier_arrive();
  const auto wait = [&] { grid.barrier_wait(std::move(arrival)); };
  if (row < 0 || row >= product.rows || !product.real.has(row)) return wait();
  normalize(params, row, wait);
}

}  // namespace

cudaError_t linear_skip_layer_norm(const Product& product, const NormStage& norm, Scratch scratch,
                                   const Tiling& tiling, Stream stream) {
  return with_tile<8>(product, tiling, [&]<class Tile>(Tile) {
    const int warps = ceil_div(product.columns, 32 * Row::kVectors * kVector);
    if (32 * warps > Tile::kMaxThreads ||
        scratch.floats < int64_t{product.rows} * product.columns) {
      return cudaErrorInvalidConfiguration;
    }
    dim3 grid = Tile::grid(product);
    const Params params{product,
                        static_cast<int>(grid.y),
                        scratch.data,
                        norm,
                        Rounding(norm.out, norm.out.dtype, product.columns),
                        Rounding(norm.residual, norm.residual.dtype, product.columns)};
    grid.y += ceil_div<int>(product.rows, grid.x);
    void* arguments[] = {const_cast<Params*>(&params)};
    return cudaLaunchCooperativeKernel(linear_norm_kernel<Tile>, grid, Tile::block(product, warps),
                                       arguments, 0, stream);
  });
}

}  // namespace jaxkern::few_rows

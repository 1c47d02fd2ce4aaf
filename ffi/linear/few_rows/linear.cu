// `linear` for a few rows.
#include "common/overlap.cuh"
#include "linear/few_rows/product.cuh"

namespace jaxkern::few_rows {
namespace {

template <class Tile>
__global__ void __launch_bounds__(Tile::kMaxThreads, 1)
    linear_kernel(const __grid_constant__ Product product,
                  const __grid_constant__ LinearOutput output, Overlap overlap) {
  overlap.wait_and_admit_next();
  __shared__ float factor;
  const auto find_factor = [&] {
    if (threadIdx.x == 0) factor = static_factor(output.out);
  };
  Tile::compute(product, find_factor, [&](Pair& pair, int row, int column) {
    activate_and_store(pair, output, factor, [&](auto tag, auto round) {
      constexpr DType T = decltype(tag)::value;
      const auto bits = round(pair.at[0][0], pair.at[0][1], 0);
      Packed packed;
      memcpy(packed.words, &bits, sizeof(bits));
      const int64_t index = int64_t{row} * output.width + column;
      store_some<T>(static_cast<char*>(output.out.data) + index * byte_width(T), packed,
                    column + 1 < product.columns ? 0b11 : 0b01);
    });
  });
}

}  // namespace

cudaError_t linear(const Product& product, const LinearOutput& output, const Tiling& tiling,
                   Stream stream) {
  return with_tile<16>(product, tiling, [&]<class Tile>(Tile) {
    return launch_kernel(linear_kernel<Tile>, {Tile::grid(product), Tile::block(product)}, stream,
                         product, output);
  });
}

}  // namespace jaxkern::few_rows

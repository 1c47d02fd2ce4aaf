// Plans and launches the Hopper kernel for a tiling.
#pragma once

#include "linear/hopper/kernel.cuh"

namespace jaxkern::hopper {

template <class Loop, class Output, class Args>
cudaError_t launch(const Product& product, const Args& args, int cluster, Stream stream,
                   int row_step = Loop::kRows) {
  const auto kernel = matmul_kernel<Loop, Output>;
  LaunchShape shape{dim3(cluster), kThreads, kSharedBytes, static_cast<unsigned>(cluster)};
  Params<Output> params{.product = product};
  params.plan.cluster = cluster;
  // Many small tiles side by side lose more by keeping in step than they gain by sharing.
  params.plan.sharers = Output::kHoldsRows && Loop::kRows == 64 ? 1 : cluster;
  // A cluster lies in one group of multiprocessors, so large ones leave some of them idle.
  int room = 0;
  if (const cudaError_t status = first_error({
          Loop::fit(params.plan, params.operands, product, row_step,
                    kSharedBytes - sizeof(Shared<Loop, Output>)),
          Output::describe(params.output, product, args, cluster),
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
          cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          with_config(shape, {stream.handle},
                      [&](const cudaLaunchConfig_t& config) {
                        return cudaOccupancyMaxActiveClusters(&room, kernel, &config);
                      }),
      })) {
    return status;
  }

  const int across = Output::kHoldsRows ? 1 : ceil_div(product.columns, Loop::kColumns);
  const int down = ceil_div(ceil_div(product.rows, row_step), Output::kHoldsRows ? 1 : cluster);
  params.schedule.across = across;
  params.schedule.backwards = stream.backwards;
  params.schedule.per_band = Schedule::kBand * across;
  shape.grid.y = std::min<int64_t>(int64_t{down} * across, room);
  return launch_kernel(kernel, shape, stream, params);
}

template <DType kInput, template <class> class Output, class Args>
cudaError_t launch_tiling(const Product& product, const Args& args, const Tiling& tiling,
                          Stream stream) {
  cudaError_t status = cudaErrorInvalidConfiguration;
  const auto offer = [&]<int kRows, int kColumns>() {
    if (tiling.rows != kRows || tiling.columns != kColumns) return;
    using Tile = Output<Fragment<kRows / 64, kColumns>>;
    if (kInput != DType::kF8 || product.fast_accumulation) {
      status = launch<MainLoop<kInput, kRows, kColumns, false>, Tile>(product, args, tiling.cluster,
                                                                      stream);
    } else if constexpr (kInput == DType::kF8 && kColumns <= 128) {
      // Promotion needs spare registers, which the widest tile does not leave.
      status = launch<MainLoop<kInput, kRows, kColumns, true>, Tile>(product, args, tiling.cluster,
                                                                     stream);
    }
  };
  offer.template operator()<128, 192>();
  offer.template operator()<128, 128>();
  offer.template operator()<64, 128>();
  offer.template operator()<64, 64>();
  return status;
}

}  // namespace jaxkern::hopper

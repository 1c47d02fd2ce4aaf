// `linear` on Hopper: each tile is activated and stored by itself.
#pragma once

#include "common/hopper/staging.cuh"
#include "linear/hopper/launch.cuh"

namespace jaxkern::hopper {

template <class Values>
class ActivatedOutput : public PlainTiles {
 public:
  static constexpr bool kHoldsRows = false;
  // The large tiles gain more from a further stage of the ring than from a second box.
  using Boxes = Staging<Values, Values::kSlabs == 1 ? 4096 : 2048>;

  struct Params {
    CUtensorMap map;
    LinearOutput output;
  };

  struct Shared {
    typename Boxes::Memory staging[kConsumerWarps];
  };

  static cudaError_t describe(Params& params, const Product& product, const LinearOutput& output,
                              int cluster) {
    if (cluster > 2) return cudaErrorInvalidConfiguration;
    params.output = output;
    return describe_boxes(params.map, output.out.data, output.out.dtype, product.rows,
                          output.width);
  }

  // One lane of each consumer warp calls this, before the block's first barrier.
  __device__ static void set_up(const Params& params, Shared&, int warp) {
    if (warp == 0) cute::prefetch_tma_descriptor(&params.map);
  }

  // Its consumers call this while the kernel before it may still run.
  __device__ static void prefetch(const Product&, const Params&) {}

  __device__ ActivatedOutput(const Product&, const Params& params, Shared& shared, int warp)
      : params_(params), boxes_(shared.staging[warp]), factor_(static_factor(params.output.out)) {}

  // This precedes a tile's main loop. `row` is the first of this warp.
  __device__ void prepare(int row, int column) {}

  // These follow it, and the first may read its ticket.
  template <class Sums>
  __device__ __forceinline__ Values take(const Sums& sums, int row, int column) {
    return sums.values();
  }

  __device__ __forceinline__ void finish(Values& values, int row, int column) {
    activate_and_store(values, params_.output, factor_, [&](auto tag, auto round) {
      boxes_.template write<decltype(tag)::value>(values, params_.map, row, column, round);
    });
  }

  __device__ void drain() const { boxes_.drain(); }

 private:
  const Params& params_;
  Boxes boxes_;
  const float factor_;
};

template <DType kInput>
cudaError_t linear(const Product& product, const LinearOutput& output, const Tiling& tiling,
                   Stream stream) {
  return launch_tiling<kInput, ActivatedOutput>(product, output, tiling, stream);
}

}  // namespace jaxkern::hopper

// The backward pass on mma.sync, for compute capability 8.0 and later.
#pragma once

#include "attention/backward/kernel.cuh"
#include "attention/products.cuh"

namespace jaxkern::backward {

template <DType T, int kHeadDim>
struct Mma {
  static constexpr DType kDType = T;
  static constexpr int kDim = kHeadDim;
  static constexpr int kMostShared = kPortableSharedBytes;

  template <int kRowCount>
  struct Matrix {
    static constexpr int kRows = kRowCount;
    Row<kDim / 8> rows[kRows];

    template <class Unit>
    __device__ __forceinline__ Unit& at(int row, int byte) {
      return *reinterpret_cast<Unit*>(reinterpret_cast<char*>(rows[row]) + byte);
    }
  };

  __device__ static void publish() {}

  template <int N, class Own, class Tile>
  __device__ __forceinline__ static void start_scores(Scores<N>& scores, const Own& own,
                                                      const Tile& tile) {
    memset(scores, 0, sizeof(scores));
    multiply_keys<Halves<T>, kDim / 8>(alone(scores), own.rows + threadIdx.x / 32 * 16, tile.rows);
  }

  template <int kPending, int N>
  __device__ static void wait(Scores<N>&) {}

  template <class... Term>
  __device__ __forceinline__ static void add(const Term&... terms) {
    (add_values<Halves<T>>(alone(terms.sums), alone(terms.left), terms.right.rows), ...);
  }

 private:
  // The products take several tiles of 16 rows.
  template <class One>
  __device__ __forceinline__ static auto& alone(One& one) {
    return reinterpret_cast<One(&)[1]>(one);
  }
};

template <DType T>
cudaError_t on_mma(const AttentionBackwardArgs& args, Stream stream) {
  return args.head_dim <= 64 ? launch<Shape<Mma<T, 64>, 32, 3>>(args, stream)
                             : launch<Shape<Mma<T, 128>, 32, 2>>(args, stream);
}

}  // namespace jaxkern::backward

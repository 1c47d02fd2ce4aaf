// The frame of every memory-bound kernel: a team of threads reads, reduces and writes one row.
//
// A team is blockDim.x threads: a power of two up to a warp, with several teams in a block, or a
// whole block. In one step it covers `span()` columns, where thread t holds vectors t,
// t + blockDim.x, and so on. A kernel describes a row as a function from a step's first column to
// that step's values. A resident row is a single step and stays in registers; any other is
// computed again in each pass, from cache.
#pragma once

#include <algorithm>
#include <cfloat>

#include "common/elements.cuh"

namespace jaxkern {

inline constexpr int kMaxTeam = 512;

// A thread's share of one step.
template <int N>
struct Values {
  float at[N];

  template <class F>
  __device__ __forceinline__ Values map(F f) const {
    Values result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.at[i] = f(at[i]);
    return result;
  }
};

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Multiply {
  __device__ float operator()(float a, float b) const { return a * b; }
};

// The larger of two values that are not negative. Unlike fmaxf, it keeps a NaN.
struct MaxMagnitude {
  __device__ float operator()(float a, float b) const {
    return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
  }
};

// The scale of a symmetric group: 1 if it has no range, NaN if it is not finite, and never so
// small that its reciprocal overflows.
__device__ __forceinline__ float symmetric_scale(float absmax, DType dtype) {
  if (!isfinite(absmax)) return nanf("");
  return absmax == 0.f ? 1.f : fmaxf(absmax / (dtype == DType::kI8 ? 127.f : 448.f), FLT_MIN);
}

template <int kVector, int kVectors, bool kResident>
class Team {
 public:
  using Step = Values<kVector * kVectors>;

  __device__ explicit Team(int width) : width_(width) {}

  __device__ int row() const { return blockIdx.x * blockDim.y + threadIdx.y; }

  // A step of a row of `source`, dequantized. Columns beyond the row's end read as code 0.
  __device__ __forceinline__ Step read(const Source& source, int64_t row, int first) const {
    Step values = {};
    merge(values, source, row, first, [](float, float value) { return value; });
    return values;
  }

  // values = op(values, that step).
  template <class Op>
  __device__ __forceinline__ void merge(Step& values, const Source& source, int64_t row, int first,
                                        Op op) const {
    with_dtype(source.dtype,
               [&](auto tag) { merge_as<tag.value>(values, source, row, first, op); });
  }

  // The same with a float vector that all rows share, if it is present.
  template <class Op>
  __device__ __forceinline__ void merge_vector(Step& values, const Source& vector, int first,
                                               Op op) const {
    if (!vector.data) return;
    with_float_dtype(vector.dtype,
                     [&](auto tag) { merge_as<tag.value>(values, vector, 0, first, op); });
  }

  // The same row, computed only once if it is resident.
  template <class Row>
  __device__ __forceinline__ auto keep(Row row) const {
    if constexpr (kResident) {
      return [values = row(0)](int) { return values; };
    } else {
      return row;
    }
  }

  // Folds `term(value)` over the row with `op`, starting from 0. Every thread gets the result.
  template <class Row, class Term, class Op>
  __device__ __forceinline__ float reduce(const Row& row, Term term, Op op) const {
    float result = 0.f;
    for_each_step([&](int first) {
      const Step values = row(first);
      for_each_vector(first, [&](int vector, int) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          result = op(result, term(values.at[vector * kVector + i]));
        }
      });
    });
    return across_threads(result, op);
  }

  template <class Row>
  __device__ __forceinline__ float first_value(const Row& row) const {
    return across_threads(threadIdx.x == 0 ? row(0).at[0] : 0.f, Add{});
  }

  // Writes this team's row of `sink`, measuring its scale if the sink asks for that.
  template <class Row>
  __device__ __forceinline__ void write(const Sink& sink, const Row& values_at) const {
    float factor = sink.static_factor();
    if (sink.measured_scale) {
      const float absmax = reduce(values_at, [](float v) { return fabsf(v); }, MaxMagnitude{});
      const float scale = symmetric_scale(absmax, sink.dtype);
      if (threadIdx.x == 0) sink.measured_scale[row()] = scale;
      factor = 1.f / scale;
    }
    const int64_t start = int64_t{row()} * width_;
    for_each_step([&](int first) {
      const Step values = values_at(first);
      with_dtype(sink.dtype, [&](auto tag) {
        for_each_vector(first, [&](int vector, int column) {
          Packed<tag.value, kVector>::store(sink.data, start + column, &values.at[vector * kVector],
                                            factor);
        });
      });
    });
  }

 private:
  __device__ int span() const { return blockDim.x * kVector * kVectors; }

  template <class F>
  __device__ __forceinline__ void for_each_step(F f) const {
    if constexpr (kResident) {
      f(0);
    } else {
#pragma unroll 1
      for (int first = blockIdx.y * span(); first < width_; first += gridDim.y * span()) f(first);
    }
  }

  template <class F>
  __device__ __forceinline__ void for_each_vector(int first, F f) const {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const int column = first + (vector * blockDim.x + threadIdx.x) * kVector;
      if (column < width_) f(vector, column);
    }
  }

  template <DType T, class Op>
  __device__ __forceinline__ void merge_as(Step& values, const Source& source, int64_t row,
                                           int first, Op op) const {
    // All loads are issued before the first is used.
    Packed<T, kVector> packed[kVectors] = {};
    for_each_vector(first, [&](int vector, int column) {
      packed[vector] = Packed<T, kVector>::load(source.data, row * width_ + column);
    });
    const float scale = is_code(T) ? source.scale_of(row) : 1.f;
#pragma unroll
    for (int i = 0; i < kVector * kVectors; ++i) {
      values.at[i] = op(values.at[i], packed[i / kVector][i % kVector] * scale);
    }
  }

  template <class Op>
  __device__ __forceinline__ float across_threads(float value, Op op) const {
    // Teams that share a warp may leave the kernel at different times, so each names its lanes.
    const unsigned lanes = min(blockDim.x, 32u);
    const unsigned mask = (~0u >> (32 - lanes)) << (threadIdx.y * lanes % 32);
#pragma unroll
    for (unsigned distance = 16; distance > 0; distance /= 2) {
      if (distance < lanes) value = op(value, __shfl_xor_sync(mask, value, distance));
    }
    if (blockDim.x <= 32) return value;

    __shared__ float of_warp[kMaxTeam / 32];
    __syncthreads();  // The previous reduction has been read.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll 1
    for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = op(value, of_warp[warp]);
    return value;
  }

  int width_;
};

struct RowShape {
  int rows;
  int width;
  bool aligned;  // Every pointer is a multiple of 16.
  bool reduces;  // False lets several blocks share a wide row.
};

// Picks a team for the shape and calls `launch(static_cast<Team*>(nullptr), grid, block)`.
template <class Launch>
cudaError_t launch_teams(const RowShape& shape, Launch launch) {
  if (shape.rows == 0 || shape.width == 0) return cudaSuccess;
  const int vector = shape.aligned && shape.width % 8 == 0 ? 8 : 1;
  const int vectors = shape.width / vector;
  const int most = vector == 8 ? 4 : 8;  // How many a thread has registers for.
  // The smallest team that holds the row, but wide enough for its accesses to fill cache lines.
  const int needed = std::max(ceil_div(vectors, most), std::min(vectors, 8));
  int threads = 1;
  while (threads < std::min(needed, kMaxTeam)) threads += std::min(threads, 32);

  const dim3 block(threads, threads <= 32 ? 128 / threads : 1);
  dim3 grid(ceil_div<unsigned>(shape.rows, block.y));
  const int held = ceil_div(vectors, threads);
  if (!shape.reduces) grid.y = std::min(ceil_div(held, most), 1024);

  if (held > most && vector == 1) {
    launch(static_cast<Team<1, 4, false>*>(nullptr), grid, block);
  } else if (held > most) {
    launch(static_cast<Team<8, 2, false>*>(nullptr), grid, block);
  } else if (vector == 1) {
    launch(static_cast<Team<1, 8, true>*>(nullptr), grid, block);
  } else if (held == 4) {
    launch(static_cast<Team<8, 4, true>*>(nullptr), grid, block);
  } else if (held == 3) {
    launch(static_cast<Team<8, 3, true>*>(nullptr), grid, block);
  } else {
    launch(static_cast<Team<8, 2, true>*>(nullptr), grid, block);
  }
  return cudaGetLastError();
}

}  // namespace jaxkern

// The frame of the memory-bound kernels: a team of threads works on one stretch of a row.
//
// A block holds blockDim.y teams. A team has blockDim.x lanes in each of blockDim.z warps. It keeps
// its stretch in registers, where member m holds vectors m, m + size, and so on.
//
// A ragged stretch need not start or end at a whole vector. Its vectors are then those that are
// aligned in memory, and the first and the last hold some elements of its neighbours.
#pragma once

#include "common/row/fold.cuh"

namespace jaxkern {

inline constexpr int kMaxTeam = 512;
inline constexpr int kMaxTeamsAcrossWarps = 8;  // In a block whose teams have several warps.
inline constexpr int kSlab = 32;  // The interleaved layout is [width / kSlab, rows, kSlab].

__device__ inline int team_number() { return blockIdx.x * blockDim.y + threadIdx.y; }

// The columns of a row from `begin` up to `end`, in a matrix of this width.
struct Stretch {
  int row;
  int begin;
  int end;
  int width;
};

template <int kVectorsEach, bool kIsRagged>
class Team : public Stretch {
 public:
  static constexpr int kVectors = kVectorsEach;
  static constexpr bool kRagged = kIsRagged;
  using Values = Array<Vector, kVectors>;

  __device__ explicit Team(const Stretch& stretch) : Stretch(stretch) {
    const int64_t first = int64_t{row} * width + begin;
    const int before = kRagged ? first & (kVector - 1) : 0;
    start_ = opaque(first >> 3);
    origin_ = begin - before;
    slots_ = opaque(ceil_div<unsigned>(end - origin_, kVector));
  }

  // Moves the stretch, which must begin with a slab, to where it lies if each matrix of `period`
  // rows is interleaved. A matrix may have up to 2^32 vectors.
  __device__ void interleave(const Divisor& period) {
    const int first = period.divide(row) * period.value();
    const int64_t within = int64_t{begin} * period.value() + int64_t{row - first} * kSlab;
    start_ = opaque((int64_t{first} * width + within) >> 3);
    rows_between_ = period.value() - 1;
  }

  __device__ unsigned size() const { return size_; }
  __device__ unsigned member() const { return member_; }

  // Slots number the vectors of the stretch. This thread's vector v may lie beyond them.
  __device__ unsigned slot(int v) const { return v * size() + member_; }
  __device__ bool has(unsigned slot) const { return slot < slots_; }
  __device__ int column(unsigned slot) const { return origin_ + slot * kVector; }

  // Where a slot lies in an array of the matrix's shape.
  __device__ int64_t index(unsigned slot) const { return (start_ + distance(slot)) * kVector; }

  template <DType T>
  __device__ __forceinline__ char* address(const void* data, unsigned slot) const {
    return vector_at<T>(vector_at<T>(data, start_), distance(slot));
  }

  // Bit i tells whether element i of a slot that the stretch has is in the stretch.
  __device__ unsigned mask(unsigned slot) const {
    if constexpr (!kRagged) return 0xFF;
    const int first = column(slot);
    return (0xFFu >> max(first + kVector - end, 0)) & (0xFFu << max(begin - first, 0));
  }

  // Calls `f(value)` for those of this thread's values that are in the stretch.
  template <class F>
  __device__ __forceinline__ void visit(const Values& values, F f) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!has(slot(v))) continue;
      const unsigned inside = mask(slot(v));
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (inside >> i & 1) f(values[v][i]);
      }
    }
  }

  template <class Term>
  __device__ __forceinline__ float sum(const Values& values, Term term) {
    float total = 0.f;
    visit(values, [&](float value) { total += term(value); });
    return reduce(total, Add{});
  }

  __device__ __forceinline__ float first_value(const Values& values) {
    const Vector& first = values[0];
    float value = first[0];
#pragma unroll
    for (int i = 1; kRagged && i < kVector; ++i) value = origin_ + i == begin ? first[i] : value;
    value = __shfl_sync(~0u, value, 0, blockDim.x);
    return across_warps(value, [](float earlier, float) { return earlier; });
  }

  // Folds one value from each member. Every member gets the result.
  template <class Op>
  __device__ __forceinline__ float reduce(float value, Op op) {
    Array<float, 1> one{value};
    across_lanes(one, blockDim.x, op);
    return across_warps(one[0], op);
  }

  // The sums of several integers from each member, with one barrier. It may be called once.
  template <int N>
  __device__ __forceinline__ void sum_once(Array<int, N>& terms) const {
    const auto across = [&] {
      if (blockDim.x < 32) return across_lanes(terms, blockDim.x, Add{});
      terms = terms.of([&](int i) { return __reduce_add_sync(~0u, terms[i]); });
    };
    across();
    if (blockDim.z == 1) return;
    __shared__ Array<int, N> of_warp[kMaxTeamsAcrossWarps][kMaxTeam / 32];
    if (threadIdx.x == 0) of_warp[threadIdx.y][threadIdx.z] = terms;
    __syncthreads();
    terms = {};
#pragma unroll 1
    for (unsigned warp = threadIdx.x; warp < blockDim.z; warp += blockDim.x) {
      terms = terms + of_warp[threadIdx.y][warp];
    }
    across();
  }

 private:
  // In vectors, from slot 0.
  __device__ unsigned distance(unsigned slot) const {
    return slot + (slot - slot % (kSlab / kVector)) * rows_between_;
  }

  // Two buffers take turns, so one is written again only after the barrier that follows its use.
  __device__ static float4* exchange(int turn) {
    __shared__ float4 of_warp[2][kMaxTeamsAcrossWarps][kMaxTeam / 32 / 4];
    return of_warp[turn][threadIdx.y];
  }

  template <class Op>
  __device__ __forceinline__ float across_warps(float value, Op op) {
    if (blockDim.z == 1) return value;
    float4* of_warp = exchange(turn_ ^= 1);
    if (threadIdx.x == 0) reinterpret_cast<float*>(of_warp)[threadIdx.z] = value;
    __syncthreads();
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.z; warp += 4) {
      const float4 four = of_warp[warp / 4];
      value = warp ? op(value, four.x) : four.x;
      if (warp + 1 < blockDim.z) value = op(value, four.y);
      if (warp + 2 < blockDim.z) value = op(value, four.z);
      if (warp + 3 < blockDim.z) value = op(value, four.w);
    }
    return value;
  }

  const unsigned size_ = opaque(blockDim.z * blockDim.x);
  const unsigned member_ = opaque(threadIdx.z * blockDim.x + threadIdx.x);
  unsigned slots_;
  int origin_;                 // The column of slot 0,
  int64_t start_;              // and the number of its vector in memory.
  unsigned rows_between_ = 0;  // From one slab of the row to the next.
  int turn_ = 0;
};

}  // namespace jaxkern

// Reads a team's stretch of a Source, dequantized.
#pragma once

#include "common/row/kinds.cuh"
#include "common/row/team.cuh"

namespace jaxkern {

// A scale or an offset for each element of a ragged vector, which may span several groups.
template <class Team>
__device__ __forceinline__ Vector each_term(const Team& team, const Scales& scales,
                                            const float* terms, int row, unsigned slot) {
  terms += scales.index(row, 0);
  const int column = team.column(slot);
  const auto group = [&](int i) {
    return scales.group.divide(min(max(column + i, 0), team.end - 1));
  };
  if (scales.group.value() < kVector) {
    return Vector::of([&](int i) { return __ldg(terms + group(i)); });
  }
  const int last = group(kVector - 1), before_last = last * scales.group.value() - column;
  const float early = __ldg(terms + group(0)), late = __ldg(terms + last);
  return Vector::of([&](int i) { return i < before_last ? early : late; });
}

// Calls a row of an optional row-major source into L2. It holds whole bytes.
template <class Team>
__device__ __forceinline__ void prefetch_row(const Team& team, const Source& source, int row) {
  if (!source.data) return;
  const unsigned bytes = team.width * byte_width(source.dtype), step = kPrefetchBytes * team.size();
  const char* start = static_cast<const char*>(source.data) + int64_t{row} * bytes;
#pragma unroll 1
  for (unsigned byte = kPrefetchBytes * team.member(); byte < bytes; byte += step) {
    prefetch_to_l2(start, byte);
  }
}

struct Replace {
  __device__ __forceinline__ Vector operator()(const Vector&, const Vector& b) const { return b; }
};

// With kOwnRow, the source is laid out like the team's matrix. Otherwise `row` is any row of a
// row-major source of the same width.
template <class Team, class Kind, bool kOwnRow = true>
class Reader {
 public:
  using Values = typename Team::Values;
  using Loads = Array<Packed, Team::kVectors>;

  __device__ Reader(const Team& team, const Source& source, int row)
      : team_(team), source_(source), row_(row) {}

  // Starting every operand before using any keeps enough bytes in flight to fill the bus.
  __device__ __forceinline__ Loads start() const {
    Loads loads;
    Kind::with(source_.dtype,
               [&](auto tag) { each([&](int v) { start_one<tag.value>(loads, v); }); });
    return loads;
  }

  // values = op(values, what was loaded).
  template <class Op>
  __device__ __forceinline__ void merge(Values& values, const Loads& loads, Op op) const {
    Kind::with(source_.dtype, [&](auto tag) {
      each([&](int v) { values[v] = op(values[v], finish<tag.value>(loads, v)); });
    });
  }

  // Both at once. Without kTogether it goes vector by vector, which takes fewer registers.
  template <bool kTogether, class Op>
  __device__ __forceinline__ void merge(Values& values, Op op) const {
    Kind::with(source_.dtype, [&](auto tag) {
      Loads loads;
      if (kTogether) each([&](int v) { start_one<tag.value>(loads, v); });
      each([&](int v) {
        if (!kTogether) start_one<tag.value>(loads, v);
        values[v] = op(values[v], finish<tag.value>(loads, v));
        // Otherwise the compiler moves `op` behind the branch on the dtype, and all vectors wait.
        if (!kTogether) values[v] = Vector::of([&](int i) { return opaque(values[v][i]); });
      });
    });
  }

 private:
  // Codes leave most of a Packed empty, so their scale and offset travel in it.
  static constexpr int kScale = 2, kOffset = 3;

  // A vector beyond the stretch reads the first one again, and is never used.
  __device__ unsigned slot(int v) const { return team_.has(team_.slot(v)) ? team_.slot(v) : 0; }

  template <class F>
  __device__ __forceinline__ static void each(F f) {
#pragma unroll
    for (int v = 0; v < Team::kVectors; ++v) f(v);
  }

  template <DType T>
  __device__ __forceinline__ void start_one(Loads& loads, int v) const {
    const int64_t row_start = int64_t{row_} * team_.width;
    const unsigned mine = slot(v);
    if constexpr (Team::kRagged) {
      const int64_t index = kOwnRow ? team_.index(mine) : row_start + team_.column(mine);
      load_anywhere<T, kOwnRow>(loads[v], source_, index);
    } else if constexpr (kOwnRow) {
      load<T>(loads[v], team_.template address<T>(source_.data, mine));
    } else {
      load<T>(loads[v],
              vector_at<T>(vector_at<T>(source_.data, (row_start + team_.begin) >> 3), mine));
    }
    if (!is_code(T) || (Kind::kPlain && v > 0)) return;
    const Scales& scales = source_.scales;
    const int64_t index =
        scales.index(row_, Kind::kPlain || Team::kRagged ? 0 : team_.column(mine));
    loads[v].words[kScale] = __float_as_uint(__ldg(scales.scale + index));
    loads[v].words[kOffset] =
        __float_as_uint(!Kind::kPlain && scales.offset ? __ldg(scales.offset + index) : -0.f);
  }

  template <DType T>
  __device__ __forceinline__ Vector finish(const Loads& loads, int v) const {
    const Vector read = decode<T>(loads[v]);
    if (!is_code(T)) return read;
    if (Kind::kPlain) return read * __uint_as_float(loads[0].words[kScale]);
    const Scales& scales = source_.scales;
    if (Team::kRagged && scales.grouped) {
      const Vector scaled = read * each_term(team_, scales, scales.scale, row_, slot(v));
      if (!scales.offset) return scaled;
      return scaled + each_term(team_, scales, scales.offset, row_, slot(v));
    }
    const uint32_t* words = loads[v].words;
    return read * __uint_as_float(words[kScale]) + __uint_as_float(words[kOffset]);
  }

  const Team& team_;
  const Source& source_;
  const int row_;
};

// An optional float for each column, which all rows share. It comes from cache, so only the teams
// that are chosen for latency spend registers on loading it early.
template <class Team>
class ColumnTerms {
 public:
  __device__ ColumnTerms(const Team& team, const Source& vector, bool present)
      : reader_(team, vector, 0), present_(present) {
    if (kEarly && present) loads_ = reader_.start();
  }

  template <class Op>
  __device__ __forceinline__ void merge(typename Team::Values& values, Op op) const {
    if (!present_) return;
    kEarly ? reader_.merge(values, loads_, op) : reader_.template merge<false>(values, op);
  }

 private:
  static constexpr bool kEarly = Team::kVectors == 1;

  const Reader<Team, Plain<Floats>, false> reader_;
  const bool present_;
  Array<Packed, Team::kVectors> loads_;
};

}  // namespace jaxkern

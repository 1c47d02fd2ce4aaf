// Rounds a team's stretch and writes it to a Sink, with the scales that it measures.
#pragma once

#include "common/row/grid.cuh"
#include "common/row/parts.cuh"
#include "common/row/reader.cuh"

namespace jaxkern {

// What a launch works out about a sink.
struct Rounding {
  Rounding() = default;

  Rounding(const Sink& sink, DType codes, int width) : codes(codes), rule(codes, sink) {
    const unsigned group = sink.scales.group.value();
    const bool fits = sink.measured && sink.scales.grouped && width % kVector == 0 &&
                      std::has_single_bit(group) && group >= kVector && group <= 32 * kVector;
    group_lanes = fits ? group / kVector : 0;
  }

  DType codes;
  GridRule rule;
  // How many lanes hold a measured group between them, with one vector each. If they cannot, this
  // is 0, and the group has to be made of whole stretches.
  int group_lanes;
};

// With kRoundsFirst, values are rounded to their codes before they take the sink's dtype. A sink
// of integers then gets the same codes, and a sink of floats the values that they stand for.
template <class Team, class Kind, bool kRoundsFirst = false>
class Writer {
 public:
  using Values = typename Team::Values;

  // Make it early, since it starts the load of a static scale.
  __device__ Writer(Team& team, const Sink& sink, const Rounding& rounding)
      : team_(team),
        sink_(sink),
        rounding_(rounding),
        lanes_(Kind::kPlain ? 0 : rounding.group_lanes) {
    if (Kind::kHasCodes && sink.scales.scale && !measured()) {
      static_scale_ = __ldg(sink.scales.scale + sink.scales.index(team.row, 0));
    }
  }

  __device__ __forceinline__ void write(const Values& values) const {
    write(values, measures_stretch() ? range(values) : Range{}, true);
  }

  // For a stretch that is one of several parts of what is measured; see parts.cuh.
  __device__ __forceinline__ void write_part(const Values& values, const Parts<Range>& ranges,
                                             Pass pass) const {
    Range whole;
    if (measures_stretch()) {
      whole = pass == Pass::kWrite ? ranges.whole() : range(values);
      if (pass == Pass::kMeasure && team_.member() == 0) ranges.mine() = whole;
    }
    if (pass != Pass::kMeasure) write(values, whole, ranges.is_first());
  }

 private:
  struct Term : Grid {
    float factor = 1.f;
  };
  using Terms = Array<Term, Team::kVectors>;

  __device__ bool measured() const { return Kind::kMeasures && sink_.measured; }
  __device__ bool symmetric() const { return Kind::kPlain || sink_.symmetric; }
  __device__ bool static_groups() const {
    return !Kind::kPlain && sink_.scales.grouped && !sink_.measured;
  }

  __device__ bool measures_stretch() const { return measured() && !lanes_; }

  __device__ __forceinline__ Range range(const Values& values) const {
    Range range;
    const auto visit = [&](auto f) { team_.visit(values, f); };
    if (symmetric()) {
      range.cover<true>(visit);
    } else {
      range.cover<false>(visit);
      range.low = team_.reduce(range.low, Min{});
    }
    range.high = team_.reduce(range.high, Max{});
    return range;
  }

  __device__ __forceinline__ void write(Values vectors, Range range, bool saves) const {
    Term whole{};
    if (measures_stretch()) {
      const int64_t index = sink_.scales.index(team_.row, team_.begin);
      saves &= team_.member() == 0;
      whole = symmetric() ? fit<true>(range, index, saves) : fit<false>(range, index, saves);
    } else if (Kind::kHasCodes && !measured()) {
      whole = given(static_scale_);
    }
    Terms terms = Terms::of([&](int) { return whole; });
    if (lanes_) {
      symmetric() ? measure_groups<true>(terms, vectors) : measure_groups<false>(terms, vectors);
    } else if (static_groups()) {
      look_up_groups(terms, vectors);
    }
    if constexpr (kRoundsFirst) {
      round(vectors, terms);
      terms = Terms::of([](int) { return Term{}; });
    }
    Kind::with(sink_.dtype, [&](auto tag) { store_as<tag.value>(vectors, terms); });
  }

  __device__ static Term given(float scale) { return {{scale}, reciprocal(scale)}; }

  template <bool kSymmetric>
  __device__ __forceinline__ Term fit(Range range, int64_t index, bool saves) const {
    const Grid grid = rounding_.rule.fit<kSymmetric>(range);
    const Scales& scales = sink_.scales;
    if (saves && (!kRoundsFirst || scales.scale)) {
      scales.scale[index] = grid.scale;
      if (!kSymmetric) scales.offset[index] = grid.offset;
    }
    return {grid, reciprocal<true>(grid.scale)};
  }

  template <bool kSymmetric>
  __device__ __forceinline__ void measure_groups(Terms& terms, const Values& vectors) const {
    Array<float, Team::kVectors> low, high;
#pragma unroll
    for (int v = 0; v < Team::kVectors; ++v) {
      Range range;
      const bool real = team_.has(team_.slot(v));
      range.cover<kSymmetric>([&](auto f) {
#pragma unroll
        for (const float value : vectors[v].at) f(value);
      });
      if (!real) range = {};
      low[v] = range.low, high[v] = range.high;
    }
    if constexpr (!kSymmetric) across_lanes(low, lanes_, Min{});
    across_lanes(high, lanes_, Max{});
    const Scales& scales = sink_.scales;
    const int64_t first = opaque(scales.index(team_.row, team_.column(team_.slot(0))));
    const unsigned between = opaque(scales.group.divide(team_.size() * kVector));
    const bool leads = (team_.member() & (lanes_ - 1)) == 0;
    terms = Terms::of([&](int v) {
      const bool saves = leads && team_.has(team_.slot(v));
      return fit<kSymmetric>({low[v], high[v]}, first + v * between, saves);
    });
  }

  __device__ __forceinline__ Vector each_scale(unsigned slot) const {
    return each_term(team_, sink_.scales, sink_.scales.scale, team_.row, slot);
  }

  // A ragged vector may need several scales, so it is divided by them here.
  __device__ __forceinline__ void look_up_groups(Terms& terms, Values& vectors) const {
#pragma unroll
    for (int v = 0; v < Team::kVectors; ++v) {
      const Vector scale = each_scale(team_.slot(v));
      terms[v] = given(Team::kRagged ? 1.f : scale[0]);
      if constexpr (Team::kRagged) {
        vectors[v] = vectors[v] * Vector::of([&](int i) { return reciprocal(scale[i]); });
      }
    }
  }

  template <DType T>
  __device__ __forceinline__ static Packed encode_with(const Vector& vector, const Term& term) {
    if constexpr (!is_code(T)) return encode<T>(vector);
    return encode<T>((Kind::kPlain ? vector : vector + -term.offset) * term.factor);
  }

  __device__ __forceinline__ void round(Values& vectors, const Terms& terms) const {
    Codes::with(rounding_.codes, [&](auto tag) {
      vectors = Values::of(
          [&](int v) { return decode<tag.value>(encode_with<tag.value>(vectors[v], terms[v])); });
    });
    if (!is_float(sink_.dtype)) return;
    vectors = Values::of([&](int v) {
      if (Team::kRagged && static_groups()) return vectors[v] * each_scale(team_.slot(v));
      return vectors[v] * terms[v].scale + (symmetric() ? -0.f : terms[v].offset);
    });
  }

  // A vector of float32 fills a sector, but takes two stores. Stores of half sectors are slow, so
  // two lanes write the first one's vector together, and then the second one's.
  __device__ __forceinline__ void store_in_pairs(const Packed& mine, unsigned slot) const {
    const bool second = slot % 2;
    uint32_t halves[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t theirs = __shfl_xor_sync(~0u, second ? mine.words[i] : mine.words[4 + i], 1);
      halves[0][i] = second ? theirs : mine.words[i];
      halves[1][i] = second ? mine.words[4 + i] : theirs;
    }
    char* address = team_.template address<DType::kF32>(sink_.data, slot - second) + 16 * second;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 half{halves[i][0], halves[i][1], halves[i][2], halves[i][3]};
      if (team_.has(slot - second + i)) *reinterpret_cast<uint4*>(address + 32 * i) = half;
    }
  }

  template <DType T>
  __device__ __forceinline__ void store_as(const Values& vectors, const Terms& terms) const {
#pragma unroll
    for (int v = 0; v < Team::kVectors; ++v) {
      const unsigned slot = team_.slot(v);
      const Packed packed = encode_with<T>(vectors[v], terms[v]);
      if (T == DType::kF32 && !Team::kRagged && blockDim.x > 1) {
        store_in_pairs(packed, slot);
        continue;
      }
      if (!team_.has(slot)) continue;
      char* address = team_.template address<T>(sink_.data, slot);
      const unsigned mask = team_.mask(slot);
      mask == 0xFF ? store<T>(address, packed) : store_some<T>(address, packed, mask);
    }
  }

  Team& team_;
  const Sink& sink_;
  const Rounding& rounding_;
  const unsigned lanes_;
  float static_scale_ = 1.f;
};

}  // namespace jaxkern

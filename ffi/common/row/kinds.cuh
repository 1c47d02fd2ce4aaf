// What a kernel is compiled to find in an operand. A narrow kind has fewer branches and registers.
#pragma once

#include "common/elements.cuh"

namespace jaxkern {

// Codes have a symmetric grid and at most one scale for each row.
template <class Set>
struct Plain : Set {
  static constexpr bool kPlain = true;
  static constexpr bool kMeasures = Set::kHasCodes;

  template <class Matrix>
  static bool takes(const Matrix& matrix) {
    return !matrix.data || (Set::has(matrix.dtype) && matrix.plain());
  }
};

// The same for a sink whose scale is not measured.
template <class Set>
struct Static : Plain<Set> {
  static constexpr bool kMeasures = false;
  static bool takes(const Sink& sink) { return Plain<Set>::takes(sink) && !sink.measured; }
};

// Codes have any grid and any groups.
template <class Set>
struct General : Set {
  static constexpr bool kPlain = false;
  static constexpr bool kMeasures = true;
};

}  // namespace jaxkern

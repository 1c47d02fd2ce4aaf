// What the backward passes of ops on rows share.
#pragma once

#include "common/operands.h"

namespace jaxkern {

// All matrices hold floats, and have a multiple of 8 columns. Their rows come in groups, and each
// part of a group has column sums of its own. Padded rows get zeros, and add nothing.
struct RowGradient {
  Source x;
  Source cotangent;
  Sink gradient;
  float* sums;  // [groups, parts, sums of a column, width]
  int groups;
  int parts;
  int rows;  // In a group.
  int width;
  RealRows real;
};

}  // namespace jaxkern

// What the backward passes of ops on rows share.
#pragma once

#include <string>

#include "common/operands.h"

namespace jaxkern {

class Call;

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

// `sums` are those of each column.
RowGradient read_row_gradient(const Call& call, int sums);
Source floats_like_x(const Call& call, const std::string& name);

}  // namespace jaxkern

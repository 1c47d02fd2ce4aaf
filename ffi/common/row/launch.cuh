// Chooses the teams for a shape.
#pragma once

#include <algorithm>

#include "common/row/team.cuh"

namespace jaxkern {

struct Work {
  int stretches;
  int length;  // Of the longest.
  int least_lanes = 1;
  bool interleaved = false;
  bool same_sums = false;  // Whether the order of a sum must not depend on `stretches`.
};

// Whether the vectors of a matrix would cross the borders of its groups.
inline bool cuts_groups(const Scales& scales) {
  return scales.grouped && scales.group.value() % kVector != 0;
}

inline bool is_little(const Work& work) {
  return !work.same_sums && int64_t{work.stretches} * work.length <= kFillingThreads * kVector;
}

// A team is the smallest that holds a stretch, but wide enough to fill the sectors that it reads.
inline dim3 block_for(const Work& work, int vectors, int most_each) {
  const bool little = is_little(work);
  const int needed = std::max(
      {ceil_div(vectors, little ? 1 : most_each), std::min(vectors / 2, 4), work.least_lanes});
  int size = 1;
  while (size < std::min(needed, kMaxTeam)) size += std::min(size, 32);

  // In the interleaved layout, neighbouring rows are neighbours in memory, so a warp takes a slab
  // of up to eight.
  int lanes = std::min(size, 32);
  if (work.interleaved && !little) {
    lanes = std::min(size, 4);
    while (size / lanes * 32 > kMaxTeam) lanes *= 2;
  }
  const int warps = size / lanes;
  return dim3(lanes, (warps == 1 ? 128 : 32) / lanes, warps);
}

// Calls `launch(static_cast<Team*>(nullptr), grid, block)` with the first Team that holds a
// stretch, if any does. `kVectors` ascends.
template <bool kRagged, int... kVectors, class Launch>
bool launch_teams(const Work& work, Launch launch) {
  const int vectors = ceil_div(work.length + (kRagged ? kVector - 1 : 0), kVector);
  const dim3 block = block_for(work, vectors, std::max({kVectors...}));
  const dim3 grid(ceil_div<unsigned>(work.stretches, block.y));
  const int each = ceil_div<int>(vectors, block.x * block.z);
  return ((each <= kVectors &&
           (launch(static_cast<Team<kVectors, kRagged>*>(nullptr), grid, block), true)) ||
          ...);
}

}  // namespace jaxkern

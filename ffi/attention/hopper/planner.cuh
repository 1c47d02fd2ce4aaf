// The warp of the Hopper kernel that takes runs, and tells the others of them in tickets.
#pragma once

#include "attention/hopper/pipeline.cuh"

namespace jaxkern::hopper {

template <int kKeys>
__device__ __forceinline__ Share share_of(const AttentionArgs& args, const Run& run, int first_key,
                                          int slab) {
  const auto tiles_begun = [&](int key) -> int {
    return ceil_div<unsigned>(key - first_key, kKeys);
  };
  const int query = run.queries.first + slab * kSlab, all = tiles_begun(run.keys.end);
  if (query >= run.queries.end) return {.slab = slab, .after = all};
  const Span top = run.keys_of(args, query), bottom = run.keys_of(args, query + kSlab - 1);
  if (top.first >= bottom.end) return {.slab = slab, .after = all};
  const int before = tiles_begun(top.first + 1) - 1, until = tiles_begun(bottom.end);
  const Span plain{tiles_begun(bottom.first) - before, (top.end - first_key) / kKeys - before};
  return {slab, before, until - before, all - until, plain};
}

// A ticket takes longer to work out than a short run takes, so each team of lanes works on one,
// with a lane for each slab. `start_together` is the barrier after which the rings can be used.
template <class Shape, class Start>
__device__ __forceinline__ void plan_runs(const Pipeline<Shape>& pipe, Start start_together) {
  constexpr unsigned kGroups = Shape::kGroups;
  const AttentionParams& params = pipe.params;
  const int team = threadIdx.x % 32 / kGroups, slab = threadIdx.x % kGroups;
  // A block that takes its work as it comes free must not take much at a time.
  const int teams = params.counter ? 1 : 32 / kGroups, total = params.runs.count();
  unsigned count = 0, returned = 0;  // Tickets.
  unsigned dealt = 0, freed = 0;     // Slabs of queries.
#pragma unroll 1
  for (int number = blockIdx.x;; number += teams * gridDim.x) {
    const Run run =
        params.runs.at(params.args, min(number + team * static_cast<int>(gridDim.x), total - 1));
    // The copy engine starts a row of a bias or a mask only on a multiple of 16 bytes.
    const int first_key = Shape::kPairwise ? run.keys.first & -16 : run.keys.first;
    const Share share = share_of<Shape::kKeys>(params.args, run, first_key, slab);
    if (count == 0) start_together();

#pragma unroll 1
    for (int turn = 0; turn < teams; ++turn, ++count) {
      const bool ends = number + turn * gridDim.x >= total;
      const unsigned slabs = __shfl_sync(~0u, ends ? 0 : slabs_of(run), turn * kGroups);
      // Old runs must make room for its ticket and for its queries.
      for (; count - returned == kMaxSlots || dealt + slabs - freed > Shape::kQuerySlabs;
           ++returned) {
        pipe.tickets.wait_empty(returned + kMaxSlots);
        freed += slabs_of(pipe.tickets[returned]->run);
      }
      __syncwarp();
      RunTicket<Shape>& ticket = *pipe.tickets[count];
      if (team == turn) {
        // Slabs go to the warpgroups in turn, so that several short runs are under way at once.
        ticket.shares[(dealt + slab) % kGroups] = share;
        if (slab == 0) {
          ticket.run = run, ticket.first_slab = dealt;
          ticket.first_key = ends ? ticket.kEnd : first_key;
        }
        pipe.tickets.barriers(count).ready.arrive();
      }
      if (ends) return;
      dealt += slabs;
    }
    if (params.counter) {
      pipe.shared.wanted.wait(~count % 2);
      if (threadIdx.x % 32 == 0) number = atomicAdd(params.counter, 1);
      number = uniform(number);
    }
  }
}

}  // namespace jaxkern::hopper

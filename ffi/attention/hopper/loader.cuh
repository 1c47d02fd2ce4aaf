// The warp of the Hopper kernel that starts its copies.
#pragma once

#include "attention/hopper/pipeline.cuh"

namespace jaxkern::hopper {

template <class... Place>
__device__ __forceinline__ void start_box(const CUtensorMap& map, SlotBarriers& barriers, void* to,
                                          Place... place) {
  cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&barriers.full),
                               static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), to,
                               place...);
}

// Starts on the first `most` of `tokens`, where `tile(i)` takes the ith tile of them. The rest of a
// tile is left as it was.
template <class T, class Place>
__device__ __forceinline__ void load_tokens(SlotBarriers& barriers, Place tile,
                                            const TokenMaps& maps, Span tokens, int most, int head,
                                            int batch) {
  constexpr int kStrip = TokenMaps::kStripRows;
  const unsigned rows = min(tokens.end - tokens.first + kStrip - 1 & -kStrip, most);
  const auto start = [&](const CUtensorMap& map, unsigned row) {
    T& place = tile(row / T::kRows);
#pragma unroll
    for (int panel = 0; panel < T::kPanels; ++panel) {
      start_box(map, barriers, place.panels[panel][row % T::kRows], panel * T::kRowBytes,
                static_cast<int>(tokens.first + row), head, batch);
    }
  };
  if (cute::elect_one_sync()) {
    barriers.full.arrive_and_expect_tx(rows * T::kPanels * T::kRowBytes);
    if (rows == T::kRows) {
      start(maps.whole, 0);
    } else {
#pragma unroll 1
      for (unsigned row = 0; row < rows;) {
        const bool whole = row + T::kRows <= rows;
        start(whole ? maps.whole : maps.strip, row);
        row += whole ? T::kRows : kStrip;
      }
    }
  }
  __syncwarp();
}

template <class Shape>
__device__ __forceinline__ void load_pairs(const Pipeline<Shape>& pipe, unsigned n, const Run& run,
                                           int slabs, int key) {
  const AttentionParams& params = pipe.params;
  const auto start = [&](const ScoreArray& array, const CUtensorMap& map, int offset) {
    if (!array.query_stride) return;
    const int width = byte_width(array.dtype);
#pragma unroll 1
    for (int byte = 0; byte < Shape::kKeys * width; byte += kSwizzleBytes) {
#pragma unroll
      for (int slab = 0; slab < Shape::kGroups; ++slab) {
        if (slab == slabs) break;
        start_box(map, pipe.pairs.barriers(n),
                  pipe.pairs[n] + slab * params.pair_bytes + offset + byte * kSlab,
                  key * width + byte, run.queries.first + slab * kSlab,
                  array.head_stride ? run.head : 0, array.batch_stride ? run.batch : 0);
      }
    }
  };
  if (cute::elect_one_sync()) {
    pipe.pairs.barriers(n).full.arrive_and_expect_tx(slabs * params.pair_bytes);
    start(params.args.bias, params.bias, 0);
    start(params.args.mask, params.mask, params.mask_offset);
  }
  __syncwarp();
}

// Calls a run's first key terms into L1. The clerks ask for them later, when they would have to
// queue behind the copies of further runs.
__device__ __forceinline__ void prefetch_terms(const AttentionArgs& args, const Run& run) {
  const int key = run.keys.first + threadIdx.x % 32 * 8;
  const auto touch = [&](const ScoreArray& array) {
    if (!array.data || array.query_stride || key >= run.keys.end) return;
    const int64_t index = row_start(array, run.batch, run.head) + key * array.key_stride;
    const char* address = static_cast<const char*>(array.data) + index * byte_width(array.dtype);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  };
  touch(args.bias), touch(args.mask);
  __syncwarp();
}

// The planner takes a further run this many tiles before it is needed. Any earlier, and the last
// runs would wait in one block while another has none.
inline constexpr int kLeadTiles = 2;

template <class Shape>
__device__ __forceinline__ void load_runs(const Pipeline<Shape>& pipe) {
  const AttentionParams& params = pipe.params;
#pragma unroll 1
  for (unsigned count = 0, n = 0;; ++count) {
    const RunTicket<Shape>& ticket = pipe.wait_ticket(count);
    const int first_key = uniform(ticket.first_key);
    const unsigned first_slab = uniform(ticket.first_slab);
    const Run run = uniform(ticket.run);
    if (first_key == ticket.kEnd) break;
    const int batch = run.in_batch(params.args);
    const auto ask_for_more = [&] {
      if (cute::elect_one_sync()) pipe.shared.wanted.arrive();
      __syncwarp();
    };
    const int late_key = run.keys.end - kLeadTiles * Shape::kKeys;
    if (late_key <= first_key) ask_for_more();
    if (Shape::kHasKeyTerms) prefetch_terms(params.args, run);
    load_tokens<typename Shape::QueryTile>(
        pipe.tickets.barriers(count),
        [&](int slab) -> auto& { return pipe.queries(first_slab + slab); }, params.query,
        run.keys.end ? run.queries : Span{}, Shape::kGroups * kSlab, run.head, batch);
#pragma unroll 1
    for (int key = first_key; key < run.keys.end; key += Shape::kKeys, ++n) {
      const auto load = [&](const auto& ring, const TokenMaps& maps) {
        load_tokens<typename Shape::KeyTile>(
            ring.barriers(n), [&](int) -> auto& { return *ring[n]; }, maps, {key, run.keys.end},
            Shape::kKeys, run.key_head, batch);
      };
      pipe.keys.wait_empty(n);
      load(pipe.keys, params.key);
      if (!Shape::kNarrow) pipe.values.wait_empty(n);
      load(pipe.values, params.value);
      if constexpr (Shape::kPairwise) {
        pipe.pairs.wait_empty(n);
        load_pairs(pipe, n, run, slabs_of(run), key);
      }
      if (key < late_key && late_key <= key + Shape::kKeys) ask_for_more();
    }
  }
}

}  // namespace jaxkern::hopper

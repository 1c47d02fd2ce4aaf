// What the roles of the Hopper kernel have in common: its shape, its parameters, and the rings in
// shared memory through which tiles pass.
#pragma once

#include <cutlass/arch/barrier.h>

#include "attention/hopper/average.cuh"
#include "attention/hopper/output.cuh"
#include "attention/hopper/terms.cuh"

namespace jaxkern::hopper {

inline constexpr int kMaxSlots = 8;
inline constexpr int kClerkWarps = 2;

// What a kernel adds to its scores.
enum class Terms {
  kNone,    // This needs a positive scale.
  kOfKeys,  // See visibility.cuh.
  kBias,    // Only a bias that depends on the query, in the dtype of the inputs.
  kAny,
};

template <DType T, int kHeadDim, Terms kTermKind>
struct Shape {
  static constexpr DType kDType = T;
  static constexpr int kDim = kHeadDim;
  static constexpr Terms kTerms = kTermKind;
  static constexpr bool kPairwise = kTerms >= Terms::kBias;
  static constexpr bool kHasKeyTerms = kTerms == Terms::kOfKeys || kTerms == Terms::kAny;

  // Wide heads are bound by the tensor cores, which two warpgroups keep busy by taking turns.
  // Narrow ones are bound by the softmax, whose latencies it takes four to hide. Their tiles are
  // small enough for long rings, so a tile's K and V share barriers, which spares them some waits.
  static constexpr bool kNarrow = kDim <= 64;
  static constexpr int kGroups = kNarrow ? 4 : 2;
  static constexpr int kWarps = kGroups * kWarpgroup / 32;
  // As registers allow.
  static constexpr int kKeys = kNarrow || kDim > 128 || kPairwise ? 64 : 128;

  // As shared memory allows. A warpgroup reads one tile's terms before it releases the values of
  // the last, so those need two slots.
  static constexpr int kQuerySlabs = kDim > 128 ? 2 : 2 * kGroups;
  static constexpr int kValueSlots = !kNarrow ? 2 : kPairwise ? 4 : kDim == 32 ? 8 : 6;
  static constexpr int kKeySlots = kDim > 128 && kPairwise ? 1 : kValueSlots;

  using QueryTile = Tile<kSlab, 2 * kDim>;
  using KeyTile = Tile<kKeys, 2 * kDim>;
  using Writer = HeadWriter<kDim, kNarrow || kPairwise ? 2048 : 4096>;
};

// The copy engine is slow to fill rows with zeros, and padding is not worth loading. So a tile that
// is not whole comes in strips.
struct TokenMaps {
  static constexpr int kStripRows = 16;
  CUtensorMap whole;
  CUtensorMap strip;
};

struct AttentionParams {
  AttentionArgs args;
  Runs runs;
  int32_t* counter;  // Of the runs that blocks took beyond their first. Without it they take turns.
  int slabs;         // Of a run.
  // For each slab, the pair ring holds the bias and then the mask, where they depend on the query.
  int mask_offset;
  int pair_bytes;
  int pair_bits;
  bool has_key_terms;
  TokenMaps query, key, value;
  CUtensorMap bias, mask, out;
};

struct SlotBarriers {
  cutlass::arch::ClusterTransactionBarrier full;  // The copy engine is done.
  cutlass::arch::ClusterBarrier ready;            // So are the threads that write beside it.
  cutlass::arch::ClusterBarrier empty;
};

__device__ __forceinline__ int slabs_of(const Run& run) {
  return ceil_div(max(run.queries.end - run.queries.first, 0), kSlab);
}

// What a warpgroup does of a run.
struct alignas(16) Share {
  int slab;
  // The tiles of keys that it passes over, that it multiplies, and that it passes over again.
  int before;
  int tiles;
  int after;
  Span plain;  // Those among the ones it multiplies in which each query sees each key.
};

// Goes with a run's queries.
template <class Shape>
struct alignas(16) RunTicket {
  static constexpr int kEnd = -1;

  Run run;
  Share shares[Shape::kGroups];
  int first_key;        // Or kEnd.
  unsigned first_slab;  // Of its queries, which take only as many slabs as are real.
};

// The pair ring takes the rest of the shared memory.
template <class Shape>
struct alignas(1024) AttentionShared {
  typename Shape::QueryTile queries[Shape::kQuerySlabs];
  typename Shape::KeyTile keys[Shape::kKeySlots];
  typename Shape::KeyTile values[Shape::kValueSlots];
  typename Shape::Writer::Memory staging[Shape::kWarps];
  std::conditional_t<Shape::kNarrow, Ones<Shape::kDType>, int> ones;
  KeyTerms<Shape::kKeys> terms[Shape::kValueSlots];  // They go with the tiles of V.
  RunTicket<Shape> tickets[kMaxSlots];
  SlotBarriers barriers[4][kMaxSlots];
  cutlass::arch::ClusterBarrier wanted;  // A phase ends when the loader nears the end of a run.
};

// Its entries are counted over the whole kernel. Without kSlots, it has 2^bits slots.
template <class Entry, unsigned kSlots = 0>
class Ring {
 public:
  __device__ Ring(Entry* entries, SlotBarriers* barriers, int bits = 0, int stride = 1)
      : entries_(entries), barriers_(barriers), bits_(bits), stride_(stride) {}

  __device__ int slot(unsigned n) const { return n - lap(n) * (kSlots ? kSlots : 1u << bits_); }
  __device__ SlotBarriers& barriers(unsigned n) const { return barriers_[slot(n)]; }
  __device__ Entry* operator[](unsigned n) const { return entries_ + slot(n) * stride_; }

  __device__ void wait_full(unsigned n) const { barriers(n).full.wait(lap(n) % 2); }
  __device__ void wait_ready(unsigned n) const { barriers(n).ready.wait(lap(n) % 2); }
  __device__ void wait_empty(unsigned n) const { barriers(n).empty.wait(~lap(n) % 2); }

  // A whole warp calls this.
  __device__ void release(unsigned n) const {
    __syncwarp();
    if (cute::elect_one_sync()) barriers(n).empty.arrive();
    __syncwarp();
  }

 private:
  __device__ uint32_t lap(unsigned n) const {
    return kSlots ? n / std::max(kSlots, 1u) : n >> bits_;
  }

  Entry* const entries_;
  SlotBarriers* const barriers_;
  const int bits_;
  const int stride_;
};

template <class Shape>
struct Pipeline {
  enum { kTickets, kValues, kKeys, kPairs };

  const AttentionParams& params;
  AttentionShared<Shape>& shared;
  Ring<RunTicket<Shape>, kMaxSlots> tickets;  // Its barriers also stand for the queries.
  Ring<typename Shape::KeyTile, Shape::kKeySlots> keys;
  Ring<typename Shape::KeyTile, Shape::kValueSlots> values;
  Ring<uint8_t> pairs;

  __device__ Pipeline(const AttentionParams& params, uint8_t* memory)
      : params(params),
        shared(*reinterpret_cast<AttentionShared<Shape>*>(memory)),
        tickets(shared.tickets, shared.barriers[kTickets]),
        keys(shared.keys, shared.barriers[Shape::kNarrow ? kValues : kKeys]),
        values(shared.values, shared.barriers[kValues]),
        pairs(memory + sizeof(shared), shared.barriers[kPairs], params.pair_bits,
              params.slabs * params.pair_bytes) {}

  // One lane of each of kMaxSlots warps calls this, before a barrier across the block.
  __device__ void init(unsigned warp) const {
#pragma unroll
    for (int ring = kTickets; ring <= kPairs; ++ring) {
      SlotBarriers& barriers = shared.barriers[ring][warp];
      barriers.full.init(Shape::kNarrow && ring == kValues ? 2 : 1);
      if (ring <= kValues) barriers.ready.init(ring == kTickets ? Shape::kGroups : 32);
      barriers.empty.init(Shape::kWarps + (ring == kTickets ? kClerkWarps : 0));
    }
    if (warp == 0) shared.wanted.init(1);
  }

  __device__ const RunTicket<Shape>& wait_ticket(unsigned n) const {
    tickets.wait_ready(n);
    return *tickets[n];
  }

  __device__ typename Shape::QueryTile& queries(unsigned slab) const {
    return shared.queries[slab % Shape::kQuerySlabs];
  }
};

}  // namespace jaxkern::hopper

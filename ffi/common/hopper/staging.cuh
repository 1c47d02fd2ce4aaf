// Moves a warp's part of a tile between its registers and the copy engine, which clips at edges.
//
// Each warp has staging memory of its own, so no barrier between warps is needed. It holds boxes
// of 16 rows by 64 columns, or by 32 in float32.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90.hpp>

#include "common/fragment.cuh"
#include "common/hopper/tensor_map.h"

namespace jaxkern::hopper {

inline constexpr int kBoxRows = 16;

__host__ __device__ constexpr int box_row_bytes(DType dtype) { return is_code(dtype) ? 64 : 128; }

inline cudaError_t describe_boxes(CUtensorMap& map, const void* data, DType dtype, int rows,
                                  int columns) {
  if (!data) return cudaSuccess;
  const int64_t row_bytes = int64_t{columns} * byte_width(dtype);
  return describe(map, data, {{row_bytes, box_row_bytes(dtype)}, {rows, kBoxRows, row_bytes}});
}

template <class Values, int kBytes>
class Staging {
 public:
  struct alignas(1024) Memory {
    uint8_t bytes[kBytes];
  };

  // One for each box that can be on its way in.
  struct Arrivals {
    cutlass::arch::ClusterTransactionBarrier of[kBytes / 1024];

    __device__ void init() {
      for (auto& barrier : of) barrier.init(1);
    }
  };

  __device__ explicit Staging(Memory& memory) : memory_(memory) {}

  // `round` is as for store_rounded, and `row` is the first of this warp. `outer` is the place
  // along any further axes of the map.
  template <DType T, class Round, class... Outer>
  __device__ __forceinline__ void write(Values& values, const CUtensorMap& map, int row, int column,
                                        Round round, Outer... outer) {
    constexpr Boxes kBoxes(T);
    const Place<T> place(memory_);
#pragma unroll
    for (int box = 0; box < kBoxes.count(); ++box) {
      using Bits = decltype(round(0.f, 0.f, 0));
      const auto pairs = Array<Bits, kBoxes.pairs()>::of([&](int p) {
        const int r = kBoxes.row_of(box, p), i = kBoxes.value_of(box, p);
        return i < Values::kEach ? round(values(r, i), values(r, i + 1), r) : Bits{};
      });
      // The copy that last used this place must have read it.
      box == 0 ? cute::tma_store_wait<0>() : cute::tma_store_wait<kBoxes.held() - 1>();
      __syncwarp();
#pragma unroll
      for (int p = 0; p < kBoxes.pairs(); p += byte_width(T) == 2 ? 4 : 1) {
        if (kBoxes.value_of(box, p) >= Values::kEach) break;
        if constexpr (byte_width(T) == 2) {
          cute::SM90_U32x4_STSM_N::copy(pairs[p], pairs[p + 1], pairs[p + 2], pairs[p + 3],
                                        place.pair(box, p));
        } else {
          place.pair(box, p) = pairs[p];
        }
      }
      hand_over([&] {
        cute::SM90_TMA_STORE::copy(&map, at(kBoxes, box), kBoxes.byte(box, column),
                                   kBoxes.row(box, row), outer...);
        cute::tma_store_arrive();
      });
    }
  }

  // Starts on the first boxes of a matrix that `read` then takes. If it `hurries`, it also calls
  // the others into L2.
  __device__ __forceinline__ void request(Arrivals& arrivals, const CUtensorMap& map, DType dtype,
                                          int row, int column, bool hurries) {
    const Boxes boxes(dtype);
    drain();
    hand_over([&] {
#pragma unroll 1
      for (int box = 0; box < boxes.count(); ++box) {
        if (box < boxes.held()) {
          fetch(arrivals, map, boxes, box, row, column);
        } else if (hurries) {
          cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&map, boxes.byte(box, column),
                                                 boxes.row(box, row));
        }
      }
    });
  }

  // Replaces each value with `merge(value, read, r)`.
  template <DType T, class Merge>
  __device__ __forceinline__ void read(Values& values, Arrivals& arrivals, const CUtensorMap& map,
                                       int row, int column, Merge merge) {
    constexpr Boxes kBoxes(T);
    const Place<T> place(memory_);
#pragma unroll
    for (int box = 0; box < kBoxes.count(); ++box) {
      const int slot = kBoxes.slot(box);
      arrivals.of[slot].wait(phases_ >> slot & 1);
      phases_ ^= 1 << slot;
      uint32_t words[16];
#pragma unroll
      for (int p = 0; p < kBoxes.pairs(); p += byte_width(T) == 2 ? 4 : 1) {
        if constexpr (byte_width(T) == 2) {
          cute::SM75_U32x4_LDSM_N::copy(place.pair(box, p), words[p], words[p + 1], words[p + 2],
                                        words[p + 3]);
        } else if constexpr (T == DType::kF32) {
          const float2 pair = place.pair(box, p);
          words[2 * p] = __float_as_uint(pair.x), words[2 * p + 1] = __float_as_uint(pair.y);
        } else {
          words[p] = place.pair(box, p);
        }
      }
      if (box + kBoxes.held() < kBoxes.count()) {
        hand_over([&] { fetch(arrivals, map, kBoxes, box + kBoxes.held(), row, column); });
      }
#pragma unroll
      for (int p = 0; p < kBoxes.pairs(); ++p) {
        const Packed pair = T == DType::kF32 ? Packed{words[2 * p % 16], words[(2 * p + 1) % 16]}
                                             : Packed{words[p]};
        const int r = kBoxes.row_of(box, p), i = kBoxes.value_of(box, p);
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          // The compiler would put this off until it has read every box, and spill them.
          values(r, i + e) = opaque(merge(values(r, i + e), decode_element<T>(pair, e), r));
        }
      }
    }
  }

  // Shared memory must outlive the copies from it.
  __device__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  // The boxes of a warp's part of a tile, numbered down the slabs and then across.
  struct Boxes {
    int element_bytes;
    int row_bytes;

    __host__ __device__ constexpr explicit Boxes(DType dtype)
        : element_bytes(byte_width(dtype)), row_bytes(box_row_bytes(dtype)) {}

    __device__ constexpr int columns() const { return element_bytes == 4 ? 32 : 64; }
    __device__ constexpr int count() const {
      return Values::kSlabs *
             (element_bytes == 4 ? Values::kColumns / 32 : ceil_div(Values::kColumns, 64));
    }
    __device__ constexpr int held() const {
      return kBytes / kBoxRows / 128 * (row_bytes == 64 ? 2 : 1);
    }
    __device__ constexpr int slot(int box) const { return box & (held() - 1); }
    __device__ constexpr int offset(int box) const { return slot(box) * kBoxRows * row_bytes; }
    __device__ constexpr int row(int box, int first) const {
      return first + box % Values::kSlabs * 64;
    }
    __device__ constexpr int byte(int box, int column) const {
      return column * element_bytes + box / Values::kSlabs * row_bytes;
    }

    // A thread has this many pairs in a box, in its two rows by turns.
    __device__ constexpr int pairs() const { return columns() / 4; }
    __device__ constexpr int row_of(int box, int pair) const {
      return box % Values::kSlabs * 2 + pair % 2;
    }
    __device__ constexpr int value_of(int box, int pair) const {
      return box / Values::kSlabs * pairs() + pair / 2 * 2;
    }
  };

  // A thread's addresses in a box. In the copy engine's swizzle, the number of the 128-byte line
  // permutes the 16-byte units of a row, so each further address is one XOR away from the first.
  template <DType T>
  class Place {
   public:
    __device__ explicit Place(const Memory& memory) : start_(cute::cast_smem_ptr_to_uint(&memory)) {
      // For 16 bits, a lane names one row of the four 8 by 8 matrices that move together.
      const unsigned lane = opaque(threadIdx.x) % 32, row = kMatrices ? lane % 16 : lane / 4;
      const unsigned byte = kMatrices ? lane / 16 * 16 : lane % 4 * 2 * byte_width(T);
      first_ = row * kRowBytes + (byte ^ (row * kRowBytes / 128 % (kRowBytes / 16) * 16));
    }

    __device__ __forceinline__ auto& pair(int box, int p) const {
      using Unit = std::conditional_t<kMatrices, cute::uint128_t,
                                      std::conditional_t<is_code(T), uint16_t, float2>>;
      const unsigned right = p / 2 * 8 * byte_width(T);
      const uint32_t moved = (first_ ^ (right / 16 * 16)) + right % 16 + p % 2 * 8 * kRowBytes;
      return *static_cast<Unit*>(__cvta_shared_to_generic(start_ + Boxes(T).offset(box) + moved));
    }

   private:
    static constexpr unsigned kRowBytes = box_row_bytes(T);
    static constexpr bool kMatrices = byte_width(T) == 2;
    uint32_t start_;
    uint32_t first_;
  };

  __device__ uint8_t* at(Boxes boxes, int box) const { return memory_.bytes + boxes.offset(box); }

  // One lane calls `start`, once the copy engine sees what all have done to the staging memory.
  template <class Start>
  __device__ __forceinline__ static void hand_over(Start start) {
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) start();
    __syncwarp();
  }

  __device__ __forceinline__ void fetch(Arrivals& arrivals, const CUtensorMap& map, Boxes boxes,
                                        int box, int row, int column) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto& barrier = arrivals.of[boxes.slot(box)];
    barrier.arrive_and_expect_tx(kBoxRows * boxes.row_bytes);
    cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), kHint, at(boxes, box),
                                 boxes.byte(box, column), boxes.row(box, row));
  }

  Memory& memory_;
  unsigned phases_ = 0;  // A bit for each barrier of the arrivals.
};

}  // namespace jaxkern::hopper

// The warps of the Hopper kernel that write the key terms, and clear what must not be multiplied.
#pragma once

#include "attention/hopper/pipeline.cuh"

namespace jaxkern::hopper {

// The warps take alternate tiles, which gives their loads twice as long to arrive.
template <class Shape>
__device__ __forceinline__ void attend_to_keys(const Pipeline<Shape>& pipe, unsigned warp) {
  static_assert(Shape::kValueSlots % kClerkWarps == 0, "a warp must see each phase of its slots");
  constexpr int kShare = Shape::kKeys / 32;
  const AttentionArgs& args = pipe.params.args;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (unsigned count = 0, n = 0;; ++count) {
    const RunTicket<Shape>& ticket = pipe.wait_ticket(count);
    if (ticket.first_key == ticket.kEnd) break;
    const int batch = ticket.run.batch, head = ticket.run.head, end = ticket.run.keys.end;
    const int first_key = ticket.first_key;
    bool has_ticket = true;
    const auto return_ticket = [&] {
      if (!std::exchange(has_ticket, false)) return;
      if (Shape::kNarrow) pipe.tickets.wait_full(count);
      pipe.tickets.release(count);
    };

#pragma unroll 1
    for (int key = first_key; key < end; key += Shape::kKeys, ++n) {
      if (n % kClerkWarps != warp) continue;
      const auto terms = Array<float, kShare>::of([&](int i) {
        return Shape::kHasKeyTerms ? key_term(args, batch, head, min(key + 32 * i + lane, end - 1))
                                   : 0.f;
      });
      return_ticket();
      const bool scans = Shape::kHasKeyTerms && args.segments;
      const bool clears = scans || key + Shape::kKeys > end;
      pipe.values.wait_empty(n);
      if (clears || Shape::kNarrow) pipe.values.wait_full(n);
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        const int row = 32 * i + lane;
        const bool real = key + row < end;
        const bool cleared =
            (scans || !real) && pipe.values[n]->template clear_if_poison<Shape::kDType>(row, real);
        const float term = Shape::kPairwise ? terms[i] : to_base2(terms[i]);
        if (Shape::kHasKeyTerms)
          pipe.shared.terms[pipe.values.slot(n)].set(row, cleared ? kPoison : term);
      }
      if (clears) cutlass::arch::fence_view_async_shared();
      pipe.values.barriers(n).ready.arrive();
    }
    return_ticket();
  }
}

}  // namespace jaxkern::hopper

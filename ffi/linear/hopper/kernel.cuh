// The persistent Hopper kernel of every matmul. Its `Output` says what becomes of a tile's values;
// linear.cuh has the simplest. The grid is (the blocks of a cluster, the clusters).
//
// Warpgroups 1 and 2 take alternate tiles, and turns at the tensor cores, so that one's output
// stage runs under the other's main loop. With a short depth they have no time to spare, so
// warpgroup 0 does all that it can: its first warp loads the operands, and the other three hand
// out tickets with each tile's place, scales and bias.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "linear/hopper/main_loop.cuh"
#include "linear/hopper/schedule.cuh"
#include "linear/hopper/tickets.cuh"
#include "linear/prefetch.cuh"

namespace jaxkern::hopper {

inline constexpr int kConsumerWarps = 2 * kWarpgroup / 32;
inline constexpr int kThreads = 3 * kWarpgroup;

// Named barriers. Each consumer has a turn, and one of its own.
enum : uint32_t { kTurn = 0, kBothConsumers = 2, kAll = 3, kOwn = 4 };
using NamedBarrier = cutlass::arch::NamedBarrier;

template <class Output>
struct Params {
  LoopPlan plan;
  Schedule schedule;
  Product product;
  typename Output::Params output;
  Operands operands;
};

// The ring takes the rest of the shared memory.
template <class Loop, class Output>
struct alignas(1024) Shared {
  typename Output::Shared output;
  Ticket<Loop, Output> tickets[2];
  LoopBarriers barriers;
};

template <class Loop, class Output>
__device__ __forceinline__ void consume(const Params<Output>& params, Shared<Loop, Output>& shared,
                                        Loop& loop, int warp) {
  const int consumer = warp / 4, below = warp % 4 * 16;
  Ticket<Loop, Output>& ticket = shared.tickets[consumer];
  const auto take_turn = [&] { NamedBarrier::sync(2 * kWarpgroup, kTurn + consumer); };
  const auto pass_turn = [&] { NamedBarrier::arrive(2 * kWarpgroup, kTurn + (consumer ^ 1)); };
  if (consumer == 1) pass_turn(), loop.skip();
  Output output(params.product, params.output, shared.output, warp);

  typename Loop::Slab sums[Loop::kSlabs] = {};
#pragma unroll 1
  for (uint32_t phase = 0;; phase ^= 1) {
    ticket.filled.wait(phase);
    const int top = uniform(ticket.row), column = uniform(ticket.column);
    if (top < 0) {
      if (top == Ticket<Loop, Output>::kEnd) take_turn();  // No barrier is left half arrived.
      break;
    }

    output.prepare(top + below, column);
    take_turn();
    loop.multiply(sums, pass_turn);
    loop.skip();

    auto values = output.take(TileSums<Loop, Output>{sums, ticket, params.product, below},
                              top + below, column);
    ticket.used.arrive();
    output.finish(values, top + below, column);
    if constexpr (Loop::kHoldsSums) memcpy(sums, values.at, sizeof(sums));
  }
  output.drain();
}

template <class Loop, class Output>
__global__ void __launch_bounds__(kThreads, 1)
    matmul_kernel(const __grid_constant__ Params<Output> params, Overlap overlap) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Loop, Output>*>(memory);
  const LoopPlan& plan = params.plan;
  const int warp = uniform(threadIdx.x / 32);
  const auto arrive = [&] {
    __syncwarp();
    if (plan.cluster == 1) return;
    cutlass::arch::fence_barrier_init();
    cute::cluster_arrive_relaxed();
  };
  const auto start_together = [&] {
    __syncwarp();
    if (plan.cluster > 1) cute::cluster_wait();
    NamedBarrier::sync(kThreads, kAll);
  };
  Loop loop(plan, memory + sizeof(shared), shared.barriers);
  if (warp < 4) {
    arrive();
    if (Output::kReadsTiles || params.product.real.lengths) overlap.wait();
    // Finding the first tile takes as long as setting up the barriers.
    const auto stretches = Output::template stretches<Loop::kRows>(params.product, params.output);
    Walk<std::decay_t<decltype(stretches)>, Loop::kColumns, Output::kHoldsRows> tile(
        stretches, params.product, plan, params.schedule);
    start_together();
    if (Loop::kSlabs > 1) cutlass::arch::warpgroup_reg_dealloc<24>();
    overlap.wait();
    if (warp == 0) {
#pragma unroll 1
      while (!tile.done()) {
        const int row = tile.row, column = tile.column;
        if (tile.is_last()) overlap.admit_next();
        if constexpr (Output::kHoldsRows) {
          tile.next();
          loop.load(params.operands, row, column, tile.row);
        } else {
          loop.load(params.operands, row, column);
          tile.next();
        }
      }
      loop.drain();
    } else {
      hand_out_tickets(params.product, params.output, tile, shared.tickets);
    }
  } else {
    if (cute::elect_one_sync()) {
      const Maps& maps = warp & 2 ? params.operands.x : params.operands.weight;
      if (warp < 8) cute::prefetch_tma_descriptor(&maps[warp % 2]);
      shared.barriers.template init<kConsumerWarps>(plan, warp - 4);
      if (warp >= 10) shared.tickets[warp % 2].init();
      Output::set_up(params.output, shared.output, warp - 4);
    }
    arrive();
    if (overlap.active) {
      prefetch_parameters<2 * kWarpgroup>(params.product);
      Output::prefetch(params.product, params.output);
    }
    start_together();
    if (Loop::kSlabs > 1) cutlass::arch::warpgroup_reg_alloc<240>();
    overlap.wait();
    consume(params, shared, loop, warp - 4);
  }
}

}  // namespace jaxkern::hopper

// Lets the warps that hold the same rows, one in each block of a cluster, tell each other two
// floats for each lane.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

namespace jaxkern::hopper {

template <int kMaxCluster>
class Exchange {
 public:
  // Each warp has its own, into which the others write.
  struct Mailbox {
    float2 from[kMaxCluster][32];
    cutlass::arch::ClusterTransactionBarrier full;
    cutlass::arch::ClusterBarrier all_read;

    __device__ void init(int cluster) {
      full.init(1);
      all_read.init(cluster);
    }
  };

  __device__ Exchange(Mailbox& mailbox, int cluster) : mailbox_(mailbox), cluster_(cluster) {}

  // Calls `use(from)`, where `from(block)` is what this lane's counterpart in that block sent.
  template <class Use>
  __device__ __forceinline__ void share(float2 mine, Use use) {
    const int lane = threadIdx.x % 32;
    float2& place = mailbox_.from[blockIdx.x][lane];
    if (cluster_ == 1) {
      place = mine;
    } else {
      mailbox_.all_read.wait(phase_ ^ 1);
      if (lane == 0) mailbox_.full.arrive_and_expect_tx(cluster_ * sizeof(mailbox_.from[0]));
#pragma unroll 4
      for (int block = 0; block < cluster_; ++block) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
            :
            : "r"(remote(&place, block)), "f"(mine.x), "f"(mine.y),
              "r"(remote(&mailbox_.full, block))
            : "memory");
      }
      mailbox_.full.wait(phase_);
      phase_ ^= 1;
    }
    use([&](int block) { return mailbox_.from[block][lane]; });
    __syncwarp();
    mailbox_.all_read.arrive(lane, lane < cluster_);
  }

  // A block must not leave while another can still arrive at its barriers.
  __device__ void drain() const {
    if (cluster_ > 1) mailbox_.all_read.wait(phase_ ^ 1);
  }

 private:
  __device__ static uint32_t remote(const void* place, int block) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(place), block);
  }

  Mailbox& mailbox_;
  const int cluster_;
  uint32_t phase_ = 0;
};

}  // namespace jaxkern::hopper

// Barriers among some of a block's threads, and TMA copies that complete on them (sm_90).
#pragma once

#include <cuda.h>

#include "cuda/ptx/async_copy.cuh"

namespace fd::cuda {

// Named barriers: `id` from 1 to 15 opens when kThreads threads have synced or arrived.
template <int kThreads>
__device__ inline void sync_at(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ inline void arrive_at(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// True in one lane of a converged warp. Unlike a test of the lane's number, it lets the compiler
// issue TMA copies without a loop over the lanes.
__device__ inline bool elect() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// Lets wgmma and TMA see what this thread wrote to shared memory.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Lets TMA see what this thread has seen of global memory.
__device__ inline void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// An mbarrier in shared memory. Its phases count from 0.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Before its memory is put to another use.
  __device__ void retire() {
    asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival, after all that the warp's lanes have done.
  __device__ void arrive_for_warp() {
    __syncwarp();
    if (elect()) arrive();
  }

  // One arrival, made when this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // The phase also waits for them, but this is no arrival.
  __device__ void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // The phase also waits for this many bytes from TMA.
  __device__ void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // `phase` is the current one or the one before; phase -1 has always ended.
  __device__ void wait(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copies the box of a cache's `map` that starts at this element.
__device__ inline void copy_box(uint32_t target, const CUtensorMap& map, int block, int head,
                                int token, int column, Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(column), "r"(token), "r"(head), "r"(block), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// Both addresses, and `bytes`, are multiples of 16.
__device__ inline void copy_bytes(uint32_t target, const void* source, uint32_t bytes,
                                  Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Asks L2 for the box that starts at this row.
__device__ inline void prefetch_box(const CUtensorMap& map, int block, int head, int token,
                                    uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {0, %1, %2, %3}], %4;" ::"l"(
          &map),
      "r"(token), "r"(head), "r"(block), "l"(policy));
}

}  // namespace fd::cuda

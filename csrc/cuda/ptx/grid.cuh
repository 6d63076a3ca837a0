// Ordering between kernels, and between the blocks of one kernel.
#pragma once

#include <cstdint>

namespace fd::cuda {

// From sm_90 on a kernel may start while the one before it still runs. Until this returns it must
// write nothing, and what it reads may be out of date.
__device__ inline void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_successor_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

[[noreturn]] __device__ inline void end_thread() {
  asm volatile("exit;" ::: "memory");
  __builtin_unreachable();
}

// Waits for every thread of the block's cluster. It keeps them in step, and orders no memory.
__device__ inline void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;");
#endif
}

// Counts one of `expected` arrivals and returns how many came before. The last arrival sees what
// the others wrote, and leaves the counter at 0 for the next launch.
__device__ inline uint32_t arrive(uint32_t* counter, uint32_t expected) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier;
}

// Whoever reads the new count with load_acquire sees what this thread wrote.
__device__ inline void add_release(uint32_t* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline uint32_t load_acquire(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

}  // namespace fd::cuda

// Kernel launches.
#pragma once

#include <atomic>
#include <cstdint>

#include "cuda/device.h"
#include "cuda/requirements.h"

namespace fd::cuda {

// The kernel must call wait_for_predecessor (ptx/grid.cuh). kSharedBytes is its dynamic shared
// memory.
template <auto kKernel, int kSharedBytes = 0, typename... Args>
void launch(const FdQueue& queue, unsigned blocks, unsigned threads, const Args&... args) {
  if constexpr (kSharedBytes > 0) {
    static std::atomic<bool> reserved[kMaxDevices];
    if (!reserved[queue.device_id]) {
      check(
          cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
          "reserve shared memory");
      reserved[queue.device_id] = true;
    }
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks,       threads,
                                  kSharedBytes, stream_of(queue),
                                  &early,       device_info(queue.device_id).early_launch};
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launch a kernel");
}

}  // namespace fd::cuda

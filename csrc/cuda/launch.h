// Kernel launches.
#pragma once

#include <atomic>
#include <cstdint>

#include "cuda/device.h"
#include "cuda/requirements.h"

namespace fd::cuda {

// A launch's blocks. Clusters of more than one need sm_90.
struct Grid {
  Grid(int64_t blocks, int cluster = 1) : blocks(blocks), cluster(cluster) {}

  unsigned blocks, cluster;
};

// The kernel must call wait_for_predecessor (ptx/grid.cuh). kSharedBytes is its dynamic shared
// memory.
template <auto kKernel, int kSharedBytes = 0, typename... Args>
void launch(const FdQueue& queue, Grid grid, unsigned threads, const Args&... args) {
  if constexpr (kSharedBytes > 0) {
    static std::atomic<bool> reserved[kMaxDevices];
    if (!reserved[queue.device_id]) {
      check(
          cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
          "reserve shared memory");
      reserved[queue.device_id] = true;
    }
  }
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const unsigned used = grid.cluster > 1 ? 2 : device_info(queue.device_id).early_launch;
  const cudaLaunchConfig_t config{grid.blocks,      threads,    kSharedBytes,
                                  stream_of(queue), attributes, used};
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launch a kernel");
}

}  // namespace fd::cuda

// Kernel launches, and the checks that every op makes before one.
#pragma once

#include <atomic>
#include <cstdint>

#include "cuda/device.h"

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

// Kernels move 16 bytes at a time.
inline void require_aligned(const char* name, const void* data) {
  const auto excess = reinterpret_cast<uintptr_t>(data) % 16;
  require(excess == 0, name, " must start at a multiple of 16 bytes on a GPU, but is ", excess,
          " bytes past one");
}

inline void require_aligned(const char* name, const FdHeads& heads) {
  require_aligned(name, heads.data);
  require(heads.token_stride % 8 == 0 && heads.head_stride % 8 == 0, name,
          " must have token and head strides that are multiples of 8 on a GPU, got ",
          heads.token_stride, " and ", heads.head_stride);
}

inline void require_supported(FdDtype dtype, const FdCache& cache) {
  require(dtype != FD_FLOAT32, "the model dtype must be bfloat16 or float16 on a GPU, got float32");
  require(cache.dtype == dtype || cache.dtype == FD_UINT8,
          "k_cache must have the model dtype or be uint8 (FP8) on a GPU");
  require_aligned("k_cache", cache.k);
  require_aligned("v_cache", cache.v);
  require_aligned("k_scale", cache.k_scale);
  require_aligned("v_scale", cache.v_scale);
}

}  // namespace fd::cuda

// The checks that every op makes before a launch.
#pragma once

#include <cstdint>

#include "common/error.h"

namespace fd::cuda {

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

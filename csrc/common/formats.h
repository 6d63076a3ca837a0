// What every device needs to know of a cache format.
#pragma once

#include "fd_ops/types.h"

namespace fd {

struct FormatInfo {
  const char* name;
  FdDtype dtype;          // of the cache's tensors
  int bits;               // of one value of K
  int v_bits;             // and of V
  bool scaled;            // each row has a scale
  bool rotated;           // rows are integers, in the axes of integer_rows.h
  FdDtype alias = dtype;  // another dtype that its tensors may have
};

// In the order of FdCacheFormat, as in fd_ops/runtime/formats.py. A dtype alone means its row,
// unless that is rotated: those share theirs.
constexpr FormatInfo kFormats[] = {
    {"fp32", FD_FLOAT32, 32, 32, false, false},
    {"fp16", FD_FLOAT16, 16, 16, false, false},
    {"bf16", FD_BFLOAT16, 16, 16, false, false},
    {"block_wise_fp8", FD_UINT8, 8, 8, true, false, FD_FLOAT8_E4M3},
    {"int8", FD_INT8, 8, 8, true, true},
    {"k8v4", FD_INT8, 8, 4, true, true},
    {"int4", FD_INT8, 4, 4, true, true},
};

// Of K, and of V.
inline int row_bytes(const FdCache& cache) {
  return cache.head_dim * kFormats[cache.format].bits / 8;
}

inline int v_row_bytes(const FdCache& cache) {
  return cache.v_head_dim * kFormats[cache.format].v_bits / 8;
}

inline int scale_bytes(const FdCache& cache) { return cache.scale_dtype == FD_FLOAT32 ? 4 : 2; }

}  // namespace fd

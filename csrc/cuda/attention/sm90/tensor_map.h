// A cache as TMA sees it.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/runtime.h"

namespace fd::cuda {

// `data` is the K or V of a 16-bit cache, seen as [rows, head_dim]. Boxes land with the 128-byte
// swizzle, and columns past head_dim as zeros.
inline CUtensorMap map_cache(const FdCache& cache, void* data, uint32_t box_rows,
                             uint32_t box_columns) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const uint64_t rows = uint64_t(cache.num_blocks) * cache.num_kv_heads * cache.block_size;
  CUtensorMap map{};
  if (rows == 0) return map;  // no block id is valid, so it is never used
  const cuuint64_t shape[] = {cuuint64_t(cache.head_dim), rows}, row_bytes = 2 * cache.head_dim;
  const cuuint32_t box[] = {box_columns, box_rows}, steps[] = {1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, data, shape, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(FD_DEVICE_ERROR, "CUDA could not describe the cache to TMA: driver error ", int{status});
  }
  return map;
}

}  // namespace fd::cuda

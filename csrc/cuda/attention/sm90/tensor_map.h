// A cache as TMA sees it.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/attention/sm90/shared.cuh"
#include "cuda/runtime.h"

namespace fd::cuda {

// `rows` is the cache's K or V. A box of 16-bit values is a panel: it lands with the 128-byte
// swizzle, and its columns past head_dim as zeros. A box of codes is whole rows.
inline CUtensorMap map_cache(const FdCache& cache, const FdPaged& rows, bool quantized,
                             uint32_t box_rows) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const uint32_t columns = quantized ? cache.head_dim / 4 : cache.head_dim;
  const cuuint64_t shape[] = {columns, cuuint64_t(cache.block_size), cuuint64_t(cache.num_kv_heads),
                              cuuint64_t(cache.num_blocks)};
  const cuuint64_t strides[] = {cuuint64_t(rows.token_stride), cuuint64_t(rows.head_stride),
                                cuuint64_t(rows.block_stride)};
  const cuuint32_t box[] = {quantized ? columns : kPanelColumns, box_rows, 1, 1},
                   steps[] = {1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, quantized ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
             rows.data, shape, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             quantized ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(FD_DEVICE_ERROR, "CUDA could not describe the cache to TMA: driver error ", int{status});
  }
  return map;
}

}  // namespace fd::cuda

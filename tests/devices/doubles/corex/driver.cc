#include <cuda.h>

#include "card.h"

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  const card::Range range = card::range_of(reinterpret_cast<void*>(address));
  *base = reinterpret_cast<CUdeviceptr>(range.base);
  *bytes = range.bytes;
  return range.base ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

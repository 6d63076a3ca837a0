#include <cuda_runtime_api.h>

#include "card.h"

// The host sees this card's memory at the same addresses. Other memory has no host pointer.
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  if (card::refuses(__func__)) return cudaErrorInvalidValue;
  *attributes = {};
  if (card::holds(address, 1)) attributes->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

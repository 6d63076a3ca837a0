// The XPU SDK's CUDA-like layer.
#pragma once

#pragma GCC visibility push(default)

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
struct cudaPointerAttributes {
  int type, device;
  void *devicePointer, *hostPointer;
};

extern "C" cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes,
                                                const void* address);

#pragma GCC visibility pop

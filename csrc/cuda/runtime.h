// Checked calls into the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include "common/error.h"

namespace fd::cuda {

// `action` completes the sentence "CUDA could not ...".
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail(status == cudaErrorMemoryAllocation ? FD_OUT_OF_MEMORY : FD_DEVICE_ERROR, "CUDA could not ",
       action, ": ", cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const FdQueue& queue) {
  return static_cast<cudaStream_t>(queue.stream);
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "inspect the stream");
  return capture != cudaStreamCaptureStatusNone;
}

#if CUDART_VERSION >= 11030
// Linking the driver would keep the library from loading on a machine without one.
template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check(status, "look up a function of the driver");
  if (!function) fail(FD_DEVICE_ERROR, "this CUDA driver lacks ", name);
  return reinterpret_cast<Function>(function);
}
#endif

inline int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

inline int attribute(cudaDeviceAttr which, int device_id) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device_id), "read the device's properties");
  return value;
}

// Makes a device current for one scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device_id) : wanted_(device_id) {
    check(cudaGetDevice(&previous_), "find the current device");
    if (previous_ != wanted_) check(cudaSetDevice(wanted_), "select the device");
  }
  ~DeviceGuard() {
    if (previous_ != wanted_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int wanted_;
  int previous_ = 0;
};

}  // namespace fd::cuda

#include <atomic>
#include <cstring>
#include <mutex>

#include "cuda/device.h"

namespace fd::cuda {
namespace {

// Its attributes tell which of the compiled architectures the driver picked for a card.
__global__ void probe() {}

std::atomic<bool> sm80_selected{false};

bool is_hopper(int device_id) {
  return FD_OPS_HOPPER && attribute(cudaDevAttrComputeCapabilityMajor, device_id) == 9;
}

DeviceInfo inspect(int device_id) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device_id);
  require(major >= 8, "the CUDA kernels need compute capability 8.0 or later, but device ",
          device_id, " has ", major, ".", attribute(cudaDevAttrComputeCapabilityMinor, device_id));
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, probe), "load kernels for this device");
  return {attribute(cudaDevAttrMultiProcessorCount, device_id),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device_id), is_hopper(device_id),
          compiled.ptxVersion >= 90, fault_flag()};
}

}  // namespace

const DeviceInfo& device_info(int device_id) {
  static DeviceInfo infos[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  require(device_id >= 0 && device_id < kMaxDevices, "the device index must be below ", kMaxDevices,
          ", got ", device_id);
  if (!known[device_id].load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex);
    if (!known[device_id]) infos[device_id] = inspect(device_id);
    known[device_id].store(true, std::memory_order_release);
  }
  return infos[device_id];
}

bool use_hopper_kernels(const DeviceInfo& device) { return device.hopper && !sm80_selected; }

const char* kernel_sets() {
  for (int id = 0; id < device_count(); ++id) {
    int major = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, id);
    if (FD_OPS_HOPPER && major == 9) return "sm90,sm80";
  }
  return "sm80";
}

void select_kernels(const char* name) {
  const bool sm80 = std::strcmp(name, "sm80") == 0;
  require(sm80 || (std::strcmp(name, "sm90") == 0 && std::strstr(kernel_sets(), name)),
          "the CUDA kernel set must be one of ", kernel_sets(), ", got ", name);
  sm80_selected = sm80;
}

}  // namespace fd::cuda

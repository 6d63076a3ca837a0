// What the library knows about each card, and which kernels it runs there.
#pragma once

#include "cuda/fault.cuh"
#include "cuda/runtime.h"

namespace fd::cuda {

constexpr int kMaxDevices = 64;

struct DeviceInfo {
  int num_sms;
  int shared_bytes_per_sm;
  bool hopper;        // the card and this build have wgmma and TMA
  bool early_launch;  // a kernel may start before its predecessor ends (ptx/grid.cuh)
  Fault* fault;       // in device memory
};

// The device must be current.
const DeviceInfo& device_info(int device_id);
bool use_hopper_kernels(const DeviceInfo& device);

const char* kernel_sets();
void select_kernels(const char* name);

}  // namespace fd::cuda

#include <atomic>
#include <cstring>
#include <mutex>

#include "cuda/device.h"

namespace fd::cuda {
namespace {

__device__ Fault first_fault;

// Its attributes tell which of the compiled architectures the driver picked for a card.
__global__ void probe() {}

std::atomic<bool> sm80_selected{false};

int attribute(cudaDeviceAttr which, int device_id) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device_id), "read the device's properties");
  return value;
}

bool is_hopper(int device_id) {
  return FD_OPS_HOPPER && attribute(cudaDevAttrComputeCapabilityMajor, device_id) == 9;
}

DeviceInfo inspect(int device_id) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device_id);
  require(major >= 8, "the CUDA kernels need compute capability 8.0 or later, but device ",
          device_id, " has ", major, ".", attribute(cudaDevAttrComputeCapabilityMinor, device_id));
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, probe), "load kernels for this device");
  void* fault = nullptr;
  check(cudaGetSymbolAddress(&fault, first_fault), "find the error flag");
  return {attribute(cudaDevAttrMultiProcessorCount, device_id),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device_id), is_hopper(device_id),
          compiled.ptxVersion >= 90, static_cast<Fault*>(fault)};
}

[[noreturn]] void report(const Fault& f) {
  const auto refuse = [](const auto&... parts) { fail(FD_INVALID_ARGUMENT, parts...); };
  switch (f.kind) {
    case FaultKind::kSlot:
      refuse("slots[", f.index, "] must be -1 or a slot below ", f.limit, ", got ", f.value);
    case FaultKind::kPosition:
      refuse("positions[", f.index, "] must be a row of cos_sin, from 0 to ", f.limit - 1, ", got ",
             f.value);
    case FaultKind::kSeqLen:
      refuse("seq_lens[", f.index, "] must be from 0 to the ", f.limit,
             " tokens that a row of block_table holds, got ", f.value);
    case FaultKind::kBlockId:
      refuse("block_table[", f.index, "] must hold block ids from 0 to ", f.limit - 1, ", got ",
             f.value);
    case FaultKind::kQueryOffsets:
      refuse("cu_seqlens_q must rise from 0 to at most the ", f.limit, " tokens of q, got ",
             f.value, " at index ", f.index);
    case FaultKind::kTreeSize:
      refuse("tree_mask describes at most ", f.limit, " new tokens of a sequence, but sequence ",
             f.index, " has ", f.value);
    case FaultKind::kForeignPlan:
      refuse("plan was not made by plan_attention for these shapes, options and kernels");
    case FaultKind::kStalePlan:
      refuse("plan is stale: seq_lens or cu_seqlens_q changed at index ", f.index,
             "; refresh it with plan_attention(..., plan=plan)");
    case FaultKind::kNone:
      break;
  }
  fail(FD_DEVICE_ERROR, "the device's error flag holds the unknown code ",
       static_cast<int>(f.kind));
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

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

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

void check_errors(const FdQueue& queue) {
  const DeviceGuard guard(queue.device_id);
  Fault* flag = device_info(queue.device_id).fault;
  const cudaStream_t stream = stream_of(queue);
  Fault fault;
  check(cudaMemcpyAsync(&fault, flag, sizeof fault, cudaMemcpyDeviceToHost, stream),
        "read the error flag");
  check(cudaStreamSynchronize(stream), "finish the queued work");
  if (fault.kind == FaultKind::kNone) return;
  check(cudaMemsetAsync(flag, 0, sizeof fault, stream), "clear the error flag");
  check(cudaStreamSynchronize(stream), "clear the error flag");
  report(fault);
}

}  // namespace fd::cuda

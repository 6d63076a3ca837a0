// Pinned memory, streams, events and CUDA IPC.
#include <cuda.h>

#include <cstring>

#include "cuda/memory.h"
#include "cuda/runtime.h"

namespace fd::cuda {
namespace {

static_assert(sizeof(cudaIpcMemHandle_t) == sizeof(FdIpcHandle));

template <typename Body>
FdStatus on_device(int32_t device_id, Body&& body) {
  return guarded([&] {
    DeviceGuard guard(device_id);
    body();
  });
}

cudaEvent_t event_of(void* event) { return static_cast<cudaEvent_t>(event); }

struct Allocation {
  CUdeviceptr base;
  size_t bytes;
};

Allocation allocation_around(const void* address) {
  using GetRange = CUresult (*)(CUdeviceptr*, size_t*, CUdeviceptr);
#if CUDART_VERSION >= 11030
  static const auto get_range = driver_function<GetRange>("cuMemGetAddressRange");
#else  // CoreX, which has to link the driver
  const GetRange get_range = cuMemGetAddressRange;
#endif
  // Driver calls need a current context, which a thread gets only from a runtime call.
  check(cudaFree(nullptr), "start on the device");
  Allocation found{};
  const CUresult result = get_range(&found.base, &found.bytes, CUdeviceptr(address));
  require(result == CUDA_SUCCESS, "address ", address, " is not in memory of this GPU");
  return found;
}

FdStatus set_device(int32_t device_id) {
  return guarded([&] { check(cudaSetDevice(device_id), "select the device"); });
}

FdStatus host_alloc(int32_t device_id, int64_t bytes, uint32_t flags, void** address) {
  return on_device(device_id, [&] {
    check(cudaHostAlloc(address, bytes, flags | cudaHostAllocPortable | cudaHostAllocMapped),
          "allocate pinned memory");
  });
}

FdStatus host_free(int32_t device_id, void* address, int64_t) {
  return on_device(device_id, [&] { check(cudaFreeHost(address), "free pinned memory"); });
}

FdStatus copy(const FdCopyParams* params) {
  return on_device(params->queue.device_id, [&] { copy_blocks(*params); });
}

#ifndef FD_OPS_ILUVATAR
FdStatus staged_copy(const FdCopyParams* params, const FdCopyStages* stages, int32_t* started) {
  return on_device(params->queue.device_id, [&] { *started = copy_in_stages(*params, *stages); });
}
#endif

FdStatus synchronize(FdQueue queue) {
  return on_device(queue.device_id,
                   [&] { check(cudaStreamSynchronize(stream_of(queue)), "wait for a stream"); });
}

// At the highest priority: the few thread blocks of a copy should not queue behind a model's many.
FdStatus stream_create(int32_t device_id, void** stream) {
  return on_device(device_id, [&] {
    int lowest, highest;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the stream priorities");
    cudaStream_t created;
    check(cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking, highest),
          "create a stream");
    *stream = created;
  });
}

FdStatus stream_destroy(FdQueue queue) {
  return on_device(queue.device_id,
                   [&] { check(cudaStreamDestroy(stream_of(queue)), "destroy a stream"); });
}

FdStatus event_record(FdQueue queue, void** event) {
  return on_device(queue.device_id, [&] {
    cudaEvent_t created;
    check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "create an event");
    const cudaError_t status = cudaEventRecord(created, stream_of(queue));
    if (status != cudaSuccess) cudaEventDestroy(created);
    check(status, "record an event");
    *event = created;
  });
}

FdStatus event_destroy(int32_t device_id, void* event) {
  return on_device(device_id,
                   [&] { check(cudaEventDestroy(event_of(event)), "destroy an event"); });
}

FdStatus event_wait(FdQueue queue, void* event) {
  return on_device(queue.device_id, [&] {
    check(cudaStreamWaitEvent(stream_of(queue), event_of(event), 0), "make a stream wait");
  });
}

FdStatus event_query(int32_t device_id, void* event, int32_t* done) {
  return on_device(device_id, [&] {
    const cudaError_t status = cudaEventQuery(event_of(event));
    *done = status == cudaSuccess;
    if (status != cudaErrorNotReady) check(status, "query an event");
  });
}

FdStatus event_synchronize(int32_t device_id, void* event) {
  return on_device(device_id,
                   [&] { check(cudaEventSynchronize(event_of(event)), "wait for an event"); });
}

FdStatus ipc_export(int32_t device_id, const void* address, FdIpcHandle* handle, int64_t* offset) {
  return on_device(device_id, [&] {
    const Allocation allocation = allocation_around(address);
    cudaIpcMemHandle_t exported;
    check(cudaIpcGetMemHandle(&exported, reinterpret_cast<void*>(allocation.base)),
          "share this tensor (only memory from cudaMalloc can be shared: turn off the framework's "
          "expandable segments or asynchronous allocator)");
    std::memcpy(handle, &exported, sizeof(exported));
    *offset = CUdeviceptr(address) - allocation.base;
  });
}

FdStatus ipc_open(int32_t device_id, const FdIpcHandle* handle, void** base, int64_t* bytes) {
  return on_device(device_id, [&] {
    cudaIpcMemHandle_t exported;
    std::memcpy(&exported, handle, sizeof(exported));
    check(cudaIpcOpenMemHandle(base, exported, cudaIpcMemLazyEnablePeerAccess),
          "map another process's memory");
    try {
      *bytes = allocation_around(*base).bytes;
    } catch (const Error&) {
      cudaIpcCloseMemHandle(*base);
      throw;
    }
  });
}

FdStatus ipc_close(int32_t device_id, void* base, int64_t) {
  return on_device(device_id, [&] {
    // Kernels that use the mapping may still be queued, on any stream.
    check(cudaDeviceSynchronize(), "wait for the device");
    check(cudaIpcCloseMemHandle(base), "unmap another process's memory");
  });
}

}  // namespace

const FdMemoryApi* memory_api() {
  static const FdMemoryApi api = [] {
    FdMemoryApi table{};
    table.set_device = set_device;
    table.host_alloc = host_alloc;
    table.host_free = host_free;
    table.copy_blocks = copy;
#ifndef FD_OPS_ILUVATAR
    table.copy_in_stages = staged_copy;
#endif
    table.synchronize = synchronize;
    table.stream_create = stream_create;
    table.stream_destroy = stream_destroy;
    table.event_record = event_record;
    table.event_destroy = event_destroy;
    table.event_wait = event_wait;
    table.event_query = event_query;
    table.event_synchronize = event_synchronize;
    table.ipc_export = ipc_export;
    table.ipc_open = ipc_open;
    table.ipc_close = ipc_close;
    return table;
  }();
  return &api;
}

}  // namespace fd::cuda

// Locked host memory, block copies and IPC. A copy is done when it returns, so there are no streams
// or events here: a swap or a layer signal waits for the framework's stream instead.
#include "xpu/memory.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <system_error>
#include <vector>

#include "common/copy_shape.h"
#include "xpu/checked.h"

namespace fd::xpu {
namespace {

static_assert(sizeof(XPUIpcMemHandle) <= sizeof(FdIpcHandle));
constexpr unsigned kEnablePeerAccess = 1;

std::string last_system_error() { return std::generic_category().message(errno); }

FdStatus set_device(int32_t device_id) {
  return guarded([&] { check(xpu_set_device(device_id), "select the device"); });
}

// Whole pages, so that freeing one buffer never unlocks a part of another.
FdStatus host_alloc(int32_t, int64_t bytes, uint32_t, void** address) {
  return guarded([&] {
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
      fail(FD_OUT_OF_MEMORY, "could not allocate ", bytes, " bytes: ", last_system_error());
    if (mlock(pages, bytes) != 0) {
      const std::string cause = last_system_error();
      munmap(pages, bytes);
      fail(FD_OUT_OF_MEMORY, "could not lock ", bytes, " bytes of host memory: ", cause,
           "; raise the limit with ulimit -l");
    }
    *address = pages;
  });
}

FdStatus host_free(int32_t, void* address, int64_t bytes) {
  return guarded([&] {
    if (munmap(address, bytes) != 0)
      fail(FD_DEVICE_ERROR, "could not free host memory: ", last_system_error());
  });
}

// How many blocks from the i-th on follow each other in memory at both ends.
int run_length(const FdCopyGroup& group, const FdCopyTensor& tensor, int i) {
  const int64_t bytes = tensor.shape.run_bytes;
  if (!is_one_run(tensor.shape) || tensor.src_stride != bytes || tensor.dst_stride != bytes)
    return 1;
  int count = 1;
  while (i + count < group.num_ids && group.src_ids[i + count] - count == group.src_ids[i] &&
         group.dst_ids[i + count] - count == group.dst_ids[i]) {
    ++count;
  }
  return count;
}

// Whether the runs of one side fill their part of memory, in whatever order.
bool has_no_gaps(const FdCopyShape& shape, const int64_t* strides) {
  return (shape.sizes[0] - 1) * strides[0] + (shape.sizes[1] - 1) * strides[1] + shape.run_bytes ==
         bytes_of(shape);
}

// The runtime has no strided copy, and a call for each run is slow. So a block without gaps, such
// as a token-major one, crosses the host link whole, and the host reorders it.
void copy_tensor(const FdCopyGroup& group, const FdCopyTensor& tensor, XPUMemcpyKind kind) {
  const FdCopyShape& shape = tensor.shape;
  const auto copy = [&](const char* src, char* dst, int64_t bytes) {
    check(xpu_memcpy(dst, src, bytes, kind), "copy blocks");
  };
  const bool reorder = !is_one_run(shape) && kind != XPU_DEVICE_TO_DEVICE &&
                       has_no_gaps(shape, shape.src_strides) &&
                       has_no_gaps(shape, shape.dst_strides);
  std::vector<char> whole(reorder ? bytes_of(shape) : 0);
  for (int i = 0, count; i < group.num_ids && bytes_of(shape) > 0; i += count) {
    count = run_length(group, tensor, i);
    const char* src = static_cast<const char*>(tensor.src) + group.src_ids[i] * tensor.src_stride;
    char* dst = static_cast<char*>(tensor.dst) + group.dst_ids[i] * tensor.dst_stride;
    if (!reorder) {
      for_each_run(shape, [&](int64_t from, int64_t to) {
        copy(src + from, dst + to, count * shape.run_bytes);
      });
    } else if (kind == XPU_DEVICE_TO_HOST) {
      copy(src, whole.data(), whole.size());
      copy_block_on_host(shape, whole.data(), dst);
    } else {
      copy_block_on_host(shape, src, whole.data());
      copy(whole.data(), dst, whole.size());
    }
  }
}

FdStatus copy_blocks(const FdCopyParams* params) {
  // In the order of FdRoute.
  static constexpr XPUMemcpyKind kKinds[] = {XPU_DEVICE_TO_HOST, XPU_HOST_TO_DEVICE,
                                             XPU_DEVICE_TO_DEVICE};
  return on_device(params->queue.device_id, [&] {
    check(xpu_wait(params->queue.stream), "wait for a stream");  // xpu_memcpy does not
    for (int g = 0; g < params->num_groups; ++g) {
      const FdCopyGroup& group = params->groups[g];
      for (int t = 0; t < group.num_tensors; ++t)
        copy_tensor(group, group.tensors[t], kKinds[params->route]);
    }
  });
}

// The runtime's handle names the address itself, not the allocation around it.
FdStatus ipc_export(int32_t device_id, const void* address, FdIpcHandle* handle, int64_t* offset) {
  return on_device(device_id, [&] {
    XPUIpcMemHandle exported{};
    check(xpu_ipc_get_memhandle(&exported, const_cast<void*>(address)), "share this tensor");
    *handle = {};
    std::memcpy(handle, &exported, sizeof exported);
    *offset = 0;
  });
}

FdStatus ipc_open(int32_t device_id, const FdIpcHandle* handle, void** base, int64_t* bytes) {
  return on_device(device_id, [&] {
    XPUIpcMemHandle exported;
    std::memcpy(&exported, handle, sizeof exported);
    check(xpu_ipc_open_memhandle(base, exported, kEnablePeerAccess),
          "map another process's memory");
    *bytes = -1;
  });
}

FdStatus peer_address(int32_t device_id, const void* address, void** peer) {
  return on_device(device_id, [&] {
    cudaPointerAttributes attributes{};
    const cudaError_t status = cudaPointerGetAttributes(&attributes, address);
    if (status != cudaSuccess)
      fail(FD_DEVICE_ERROR, "the XPU runtime could not inspect ", address, ": error ",
           static_cast<int>(status));
    require(attributes.hostPointer, "ptr must be XPU memory that the host can see, got ", address);
    *peer = attributes.hostPointer;
  });
}

}  // namespace

const FdMemoryApi* memory_api() {
  static const FdMemoryApi api = [] {
    FdMemoryApi table{};
    table.set_device = set_device;
    table.host_alloc = host_alloc;
    table.host_free = host_free;
    table.copy_blocks = copy_blocks;
    table.synchronize = synchronize;
    table.ipc_export = ipc_export;
    table.ipc_open = ipc_open;
    table.peer_address = peer_address;
    return table;
  }();
  return &api;
}

}  // namespace fd::xpu

// Host memory, block copies and POSIX shared memory. There are no streams: calls return when done.
#include "cpu/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <system_error>

#include "common/copy_shape.h"
#include "common/error.h"

namespace fd::cpu {
namespace {

template <typename... Parts>
[[noreturn]] void fail_with(int code, const Parts&... action) {
  fail(code == ENOMEM || code == ENOSPC ? FD_OUT_OF_MEMORY : FD_DEVICE_ERROR, "could not ",
       action..., ": ", std::generic_category().message(code));
}

// Shared if there is a file, otherwise private and zeroed.
void* map(int64_t bytes, int file = -1) {
  const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (address == MAP_FAILED) fail_with(errno, "map ", bytes, " bytes");
  return address;
}

FdStatus unmap(int32_t, void* address, int64_t bytes) {
  return guarded([&] {
    if (munmap(address, bytes) != 0) fail_with(errno, "unmap ", address);
  });
}

FdStatus host_alloc(int32_t, int64_t bytes, uint32_t, void** address) {
  return guarded([&] { *address = map(bytes); });
}

FdStatus copy_blocks(const FdCopyParams* params) {
  for (int g = 0; g < params->num_groups; ++g) {
    const FdCopyGroup& group = params->groups[g];
    for (int t = 0; t < group.num_tensors; ++t) {
      const auto [src, dst, src_stride, dst_stride, shape] = group.tensors[t];
      for (int i = 0; i < group.num_ids; ++i) {
        copy_block_on_host(shape, static_cast<const char*>(src) + group.src_ids[i] * src_stride,
                           static_cast<char*>(dst) + group.dst_ids[i] * dst_stride);
      }
    }
  }
  return FD_OK;
}

// An open shared memory object. Its mappings outlive it.
struct SharedFile {
  SharedFile(const std::string& name, int flags)
      : descriptor(shm_open(("/" + name).c_str(), O_RDWR | flags, S_IRUSR | S_IWUSR)) {
    if (descriptor < 0) fail_with(errno, "open the shared memory ", name);
  }
  ~SharedFile() { close(descriptor); }
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;

  const int descriptor;
};

struct Segment {
  std::string name;
  int64_t bytes;
  pid_t creator;
};

std::mutex segments_mutex;
std::map<uintptr_t, Segment> segments;  // from shared_alloc, by address

FdStatus shared_alloc(const char* name, int64_t bytes, void** address) {
  return guarded([&] {
    require(std::strlen(name) < FD_IPC_HANDLE_BYTES, "the name ", name, " is too long");
    const SharedFile file(name, O_CREAT | O_EXCL);
    try {
      // Reserved now, or a full /dev/shm would end the process with SIGBUS at a later write.
      int code;
      do code = posix_fallocate(file.descriptor, 0, bytes);
      while (code == EINTR);
      if (code != 0) fail_with(code, "reserve ", bytes, " bytes in /dev/shm");
      *address = map(bytes, file.descriptor);
    } catch (const Error&) {
      shm_unlink((std::string("/") + name).c_str());
      throw;
    }
    const std::lock_guard lock(segments_mutex);
    segments[uintptr_t(*address)] = {name, bytes, getpid()};
  });
}

FdStatus shared_free(void* address) {
  return guarded([&] {
    const std::lock_guard lock(segments_mutex);
    const auto found = segments.find(uintptr_t(address));
    require(found != segments.end(), "address ", address, " is not from shared_alloc");
    const Segment& segment = found->second;
    if (segment.creator == getpid()) shm_unlink(("/" + segment.name).c_str());  // not after a fork
    munmap(address, segment.bytes);
    segments.erase(found);
  });
}

FdStatus ipc_export(int32_t, const void* address, FdIpcHandle* handle, int64_t* offset) {
  return guarded([&] {
    const std::lock_guard lock(segments_mutex);
    auto found = segments.upper_bound(uintptr_t(address));
    const bool inside = found != segments.begin() &&
                        int64_t(uintptr_t(address) - (--found)->first) < found->second.bytes;
    require(inside,
            "this CPU tensor is in private memory and cannot be shared in place: allocate it with "
            "fd_ops.transfer.shared_zeros(shape, dtype)");
    *handle = {};
    found->second.name.copy(handle->bytes, FD_IPC_HANDLE_BYTES - 1);
    *offset = uintptr_t(address) - found->first;
  });
}

FdStatus ipc_open(int32_t, const FdIpcHandle* handle, void** base, int64_t* bytes) {
  return guarded([&] {
    const std::string name(handle->bytes, strnlen(handle->bytes, FD_IPC_HANDLE_BYTES));
    const SharedFile file(name, 0);
    struct stat status;
    if (fstat(file.descriptor, &status) != 0) fail_with(errno, "inspect ", name);
    require(status.st_uid == geteuid(), "the shared memory ", name, " belongs to another user");
    *bytes = status.st_size;
    *base = map(*bytes, file.descriptor);
  });
}

}  // namespace

const FdMemoryApi* memory_api() {
  static const FdMemoryApi api = [] {
    FdMemoryApi table{};
    table.host_alloc = host_alloc;
    table.host_free = unmap;
    table.copy_blocks = copy_blocks;
    table.shared_alloc = shared_alloc;
    table.shared_free = shared_free;
    table.ipc_export = ipc_export;
    table.ipc_open = ipc_open;
    table.ipc_close = unmap;
    return table;
  }();
  return &api;
}

}  // namespace fd::cpu

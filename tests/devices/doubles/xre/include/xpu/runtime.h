// As much of the XPU runtime as csrc/xpu uses. Every function returns XPU_SUCCESS or an error code.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)

#define XPURT_VERSION_MAJOR 5

enum { XPU_SUCCESS };
enum XPUMemcpyKind { XPU_DEVICE_TO_HOST, XPU_HOST_TO_DEVICE, XPU_DEVICE_TO_DEVICE };
using XPUStream = void*;
struct XPUIpcMemHandle {
  char reserved[64];
};

extern "C" {
const char* xpu_strerror(int code);
int xpu_device_count(int* count);
int xpu_current_device(int* device);
int xpu_set_device(int device);
int xpu_wait(XPUStream stream = nullptr);
int xpu_memcpy(void* dst, const void* src, uint64_t bytes, XPUMemcpyKind kind);
int xpu_ipc_get_memhandle(XPUIpcMemHandle* handle, void* address);
int xpu_ipc_open_memhandle(void** address, XPUIpcMemHandle handle, unsigned flags);
}

#pragma GCC visibility pop

// Checked calls into the XPU runtime.
#pragma once

#include <xpu/runtime.h>

#include "common/error.h"

#if defined(XPURT_VERSION_MAJOR) && XPURT_VERSION_MAJOR < 5
#error "fd-ops needs version 5 or later of the XPU runtime"
#endif

namespace fd::xpu {

// `action` completes the sentence "the XPU runtime could not ...".
inline void check(int status, const char* action) {
  if (status == XPU_SUCCESS) return;
  fail(FD_DEVICE_ERROR, "the XPU runtime could not ", action, ": ", xpu_strerror(status), " (",
       status, ")");
}

// The body of an ABI function, with a device current for that long.
template <typename Body>
FdStatus on_device(int32_t device_id, Body&& body) {
  int previous = device_id;
  const FdStatus status = guarded([&] {
    check(xpu_current_device(&previous), "find the current device");
    if (previous != device_id) check(xpu_set_device(device_id), "select the device");
    body();
  });
  if (previous != device_id) xpu_set_device(previous);
  return status;
}

inline FdStatus synchronize(FdQueue queue) {
  return on_device(queue.device_id, [&] { check(xpu_wait(queue.stream), "wait for a stream"); });
}

}  // namespace fd::xpu

// A device's FdMemoryApi, called from Python.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <string>

#include "common/error.h"
#include "core/device.h"
#include "fd_ops/memory.h"

namespace fd::python {

namespace py = pybind11;

inline void* pointer(uintptr_t value) { return reinterpret_cast<void*>(value); }

class Memory {
 public:
  explicit Memory(const std::string& kind)
      : kind_(kind), device_(core::Device::get(core::device_kind(kind))) {
    if (device_.api().memory) api_ = *device_.api().memory;
  }

  const FdMemoryApi& api() const { return api_; }

  // Functions that come together are known by the first of them.
  bool has(const std::string& name) const {
    const std::map<std::string, bool> present = {
        {"set_device", api_.set_device},       {"host_alloc", api_.host_alloc},
        {"copy_blocks", api_.copy_blocks},     {"synchronize", api_.synchronize},
        {"stream_create", api_.stream_create}, {"shared_alloc", api_.shared_alloc},
        {"ipc_export", api_.ipc_export},       {"ipc_open", api_.ipc_open},
        {"ipc_close", api_.ipc_close},         {"peer_address", api_.peer_address}};
    return present.at(name);
  }

  // Calls a function of the table without the GIL.
  template <auto Function, typename... Arguments>
  void call(Arguments... arguments) const {
    const py::gil_scoped_release unlocked;
    call_unlocked<Function>(arguments...);
  }

  // The same for a caller that has released it.
  template <auto Function, typename... Arguments>
  void call_unlocked(Arguments... arguments) const {
    require(api_.*Function, "the ", kind_, " library lacks a memory function that this call needs");
    device_.check((api_.*Function)(arguments...));
  }

  // For a function whose last parameter receives a pointer.
  template <auto Function, typename... Arguments>
  uintptr_t make(Arguments... arguments) const {
    void* made = nullptr;
    call<Function>(arguments..., &made);
    return reinterpret_cast<uintptr_t>(made);
  }

 private:
  std::string kind_;
  const core::Device& device_;
  FdMemoryApi api_{};
};

}  // namespace fd::python

// fd_ops._native: private to the package. fd_ops/_native.pyi gives the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/error.h"
#include "core/device.h"
#include "python/bindings.h"
#include "python/bridge.h"

namespace fd::python {
namespace {

void translate_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetString(error.status == FD_INVALID_ARGUMENT ? PyExc_ValueError
                    : error.status == FD_OUT_OF_MEMORY  ? PyExc_MemoryError
                                                        : PyExc_RuntimeError,
                    error.what());
  }
}

core::Device& device_named(const std::string& kind) {
  return core::Device::get(core::device_kind(kind));
}

int32_t device_count(const std::string& kind) {
  const core::Device& device = device_named(kind);
  int32_t count = 0;
  device.check(device.api().device_count(&count));
  return count;
}

void check_errors(const std::string& kind, int32_t index, uintptr_t stream) {
  const core::Device& device = device_named(kind);
  device.check(device.api().check_errors({index, reinterpret_cast<void*>(stream)}));
}

py::list used_devices() {
  py::list devices;
  for (const core::Place& place : core::Device::used_places()) {
    devices.append(py::make_tuple(core::name_of(place.kind), place.index));
  }
  return devices;
}

void bind_devices(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("is_built", [](const std::string& kind) {
    return core::Device::is_built(core::device_kind(kind));
  });
  module.def("load_library", [](const std::string& kind, const std::string& path) {
    core::Device::get(core::device_kind(kind), path);
  });
  module.def("device_count", device_count, unlocked);
  module.def("kernel_sets",
             [](const std::string& kind) { return device_named(kind).kernel_sets(); });
  module.def("select_kernels", [](const std::string& kind, const std::string& name) {
    device_named(kind).select_kernels(name);
  });
  module.def("used_devices", used_devices);
  module.def("check_errors", check_errors, unlocked);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(translate_error);
  py::class_<Bridge>(module, "Bridge").def(py::init<const py::object&, const py::object&, bool>());
  module.def("to_dlpack", to_dlpack);
  module.def("offer_loan", offer_loan);
  bind_devices(module);
  bind_key_index(module);
  bind_block_queue(module);
  bind_ledger(module);
  bind_memory(module);
  bind_ops(module);
  bind_pace(module);
  bind_shelf(module);
  bind_swap(module);
}

}  // namespace fd::python

// _native.Memory: a device's FdMemoryApi, with addresses, streams and events as integers.
#include "fd_ops/memory.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <map>
#include <tuple>
#include <vector>

#include "common/error.h"
#include "core/device.h"
#include "python/bindings.h"
#include "python/bridge.h"

namespace fd::python {
namespace {

using Int64Array = py::array_t<int64_t, py::array::c_style>;
using Group = std::tuple<Int64Array, Int64Array, Int64Array>;  // rows, source and destination ids

// A row of the table that fd_ops/ops/blocks.py builds.
struct Row {
  int64_t src, dst, src_stride, dst_stride, block_bytes, src_blocks, dst_blocks;
};

void* pointer(uintptr_t value) { return reinterpret_cast<void*>(value); }

std::vector<int32_t> checked_ids(const Int64Array& given, int64_t limit, const std::string& name) {
  std::vector<int32_t> ids(given.size());
  const int64_t* data = given.data();
  for (size_t i = 0; i < ids.size(); ++i) {
    require(0 <= data[i] && data[i] < limit, name, "[", i, "] is ", data[i], ", but there are ",
            limit, " blocks");
    ids[i] = data[i];
  }
  return ids;
}

// A group whose ids are in range, and whose result does not depend on the order of its copies.
class CheckedGroup {
 public:
  CheckedGroup(const Group& group, const std::string& src_name, const std::string& dst_name) {
    const auto& [table, src_ids, dst_ids] = group;
    require(src_ids.size() == dst_ids.size(), src_name, " and ", dst_name,
            " must be equally long, got ", src_ids.size(), " and ", dst_ids.size());
    const size_t count = table.nbytes() / sizeof(Row);
    int64_t src_blocks = count ? INT_MAX : 0, dst_blocks = src_blocks;
    bool in_place = false;
    for (size_t i = 0; i < count; ++i) {
      const Row& row = reinterpret_cast<const Row*>(table.data())[i];
      tensors_.push_back(
          {pointer(row.src), pointer(row.dst), row.src_stride, row.dst_stride, row.block_bytes});
      src_blocks = std::min(src_blocks, row.src_blocks);
      dst_blocks = std::min(dst_blocks, row.dst_blocks);
      in_place |= row.src == row.dst;
    }
    src_ids_ = checked_ids(src_ids, src_blocks, src_name);
    dst_ids_ = checked_ids(dst_ids, dst_blocks, dst_name);

    std::vector<bool> written(dst_ids_.empty() ? 0 : dst_blocks);
    for (const int32_t id : dst_ids_) {
      require(!written[id], dst_name, " must not repeat, got block ", id, " twice");
      written[id] = true;
    }
    for (size_t i = 0; in_place && i < src_ids_.size(); ++i) {
      require(src_ids_[i] >= dst_blocks || !written[src_ids_[i]], "block ", src_ids_[i],
              " of one tensor is in both ", src_name, " and ", dst_name);
    }
  }

  FdCopyGroup view() const {
    return {tensors_.data(), src_ids_.data(), dst_ids_.data(), int32_t(tensors_.size()),
            int32_t(src_ids_.size())};
  }

 private:
  std::vector<FdCopyTensor> tensors_;
  std::vector<int32_t> src_ids_, dst_ids_;
};

std::vector<CheckedGroup> check_copy(const std::vector<Group>& groups, const std::string& src_name,
                                     const std::string& dst_name) {
  std::vector<CheckedGroup> checked;
  for (const Group& group : groups) checked.emplace_back(group, src_name, dst_name);
  return checked;
}

// For each tensor, its address, number of blocks and bytes in a block; then the device of them all.
// A swap names every tensor of a cache, and Python would take a tenth of its time to read them.
py::tuple describe_blocks(const Bridge& bridge, const py::list& tensors) {
  Int64Array rows({py::ssize_t(tensors.size()), py::ssize_t(3)});
  int64_t* row = rows.mutable_data();
  core::Place place;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string name = "tensors[" + std::to_string(i) + "]";
    const core::Tensor tensor = bridge.required(name.c_str(), tensors[i]);
    require(tensor.rank > 0 && !tensor.empty(), name, " must have an axis and an element");
    core::require_dtype(tensor,
                        {FD_BFLOAT16, FD_FLOAT16, FD_FLOAT32, FD_UINT8, FD_INT32, FD_INT64});
    core::require_contiguous(tensor);
    core::require_place(tensor, {&tensor});
    require(!tensor.read_only, name, " must be writable");
    if (i == 0) place = tensor.place;
    require(tensor.place == place, name, " must be on ", place, ", got ", tensor.place);
    int64_t block_bytes = core::size_of(tensor.dtype);
    for (int axis = 1; axis < tensor.rank; ++axis) block_bytes *= tensor.shape[axis];
    *row++ = reinterpret_cast<intptr_t>(tensor.data);
    *row++ = tensor.shape[0];
    *row++ = block_bytes;
  }
  return py::make_tuple(rows, core::name_of(place.kind), place.index);
}

class Memory {
 public:
  explicit Memory(const std::string& kind)
      : kind_(kind), device_(core::Device::get(core::device_kind(kind))) {
    if (device_.api().memory) api_ = *device_.api().memory;
  }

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

using Api = FdMemoryApi;
using Self = const Memory&;

void copy_blocks(Self self, int32_t device, uintptr_t stream, int route,
                 const std::vector<Group>& groups, const std::string& src_name,
                 const std::string& dst_name) {
  const std::vector<CheckedGroup> checked = check_copy(groups, src_name, dst_name);
  std::vector<FdCopyGroup> views;
  for (const CheckedGroup& group : checked) views.push_back(group.view());
  const FdCopyParams params{
      {device, pointer(stream)}, FdRoute(route), views.data(), int32_t(views.size())};
  self.call<&Api::copy_blocks>(&params);
}

void bind_streams(py::class_<Memory>& memory) {
  memory.def("synchronize", [](Self self, int32_t device, uintptr_t stream) {
    self.call<&Api::synchronize>(FdQueue{device, pointer(stream)});
  });
  memory.def("stream_create",
             [](Self self, int32_t device) { return self.make<&Api::stream_create>(device); });
  memory.def("stream_destroy", [](Self self, int32_t device, uintptr_t stream) {
    self.call<&Api::stream_destroy>(FdQueue{device, pointer(stream)});
  });
  memory.def("event_record", [](Self self, int32_t device, uintptr_t stream) {
    return self.make<&Api::event_record>(FdQueue{device, pointer(stream)});
  });
  memory.def("event_destroy", [](Self self, int32_t device, uintptr_t event) {
    self.call<&Api::event_destroy>(device, pointer(event));
  });
  memory.def("event_wait", [](Self self, int32_t device, uintptr_t stream, uintptr_t event) {
    self.call<&Api::event_wait>(FdQueue{device, pointer(stream)}, pointer(event));
  });
  memory.def("event_query", [](Self self, int32_t device, uintptr_t event) {
    int32_t done = 0;
    self.call<&Api::event_query>(device, pointer(event), &done);
    return done != 0;
  });
  memory.def("event_synchronize", [](Self self, int32_t device, uintptr_t event) {
    self.call<&Api::event_synchronize>(device, pointer(event));
  });
  memory.def("event_synchronize_and_write",
             [](Self self, int32_t device, uintptr_t event, int file, const std::string& data) {
               const py::gil_scoped_release unlocked;
               self.call_unlocked<&Api::event_synchronize>(device, pointer(event));
               return write(file, data.data(), data.size());
             });
}

void bind_sharing(py::class_<Memory>& memory) {
  memory.def("shared_alloc", [](Self self, const std::string& name, int64_t bytes) {
    return self.make<&Api::shared_alloc>(name.c_str(), bytes);
  });
  memory.def("shared_free",
             [](Self self, uintptr_t address) { self.call<&Api::shared_free>(pointer(address)); });
  memory.def("ipc_export", [](Self self, int32_t device, uintptr_t address) {
    FdIpcHandle handle{};
    int64_t offset = 0;
    self.call<&Api::ipc_export>(device, pointer(address), &handle, &offset);
    return std::pair(py::bytes(handle.bytes, sizeof(handle)), offset);
  });
  memory.def("ipc_open", [](Self self, int32_t device, const std::string& exported) {
    FdIpcHandle handle;
    require(exported.size() == sizeof(handle), "an IPC handle has ", sizeof(handle), " bytes, got ",
            exported.size());
    std::memcpy(&handle, exported.data(), sizeof(handle));
    void* base = nullptr;
    int64_t bytes = 0;
    self.call<&Api::ipc_open>(device, &handle, &base, &bytes);
    return std::pair(reinterpret_cast<uintptr_t>(base), bytes);
  });
  memory.def("ipc_close", [](Self self, int32_t device, uintptr_t base, int64_t bytes) {
    self.call<&Api::ipc_close>(device, pointer(base), bytes);
  });
  memory.def("peer_address", [](Self self, int32_t device, uintptr_t address) {
    return self.make<&Api::peer_address>(device, pointer(address));
  });
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("describe_blocks", describe_blocks);
  py::class_<Memory> memory(module, "Memory");
  memory.def(py::init<const std::string&>());
  memory.def("has", &Memory::has);
  memory.def("set_device", [](Self self, int32_t device) { self.call<&Api::set_device>(device); });
  memory.def("host_alloc", [](Self self, int32_t device, int64_t bytes, uint32_t flags) {
    return self.make<&Api::host_alloc>(device, bytes, flags);
  });
  memory.def("host_free", [](Self self, int32_t device, uintptr_t address, int64_t bytes) {
    self.call<&Api::host_free>(device, pointer(address), bytes);
  });
  memory.def("check_copy",
             [](Self, const std::vector<Group>& groups, const std::string& src_name,
                const std::string& dst_name) { check_copy(groups, src_name, dst_name); });
  memory.def("copy_blocks", copy_blocks);
  bind_streams(memory);
  bind_sharing(memory);
}

}  // namespace fd::python

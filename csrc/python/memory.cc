// _native.Memory: a device's FdMemoryApi, with addresses, streams and events as integers.
#include "python/memory.h"

#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <tuple>
#include <vector>

#include "python/bindings.h"
#include "python/block_array.h"
#include "python/checked_group.h"

namespace fd::python {
namespace {

using Api = FdMemoryApi;
using Self = const Memory&;

// The table that fd_ops/runtime/blocks.py builds, then the source and the destination ids.
using Group = std::tuple<Int64Array, Int64Array, Int64Array>;

class CheckedCopy {
 public:
  CheckedCopy(const std::vector<Group>& groups, const std::string& src_name,
              const std::string& dst_name) {
    for (const auto& [table, src_ids, dst_ids] : groups) {
      const auto* rows = reinterpret_cast<const CopyRow*>(table.data());
      groups_.emplace_back(std::vector(rows, rows + table.nbytes() / sizeof(CopyRow)),
                           NamedIds{src_ids, src_name}, NamedIds{dst_ids, dst_name});
    }
    for (const CheckedGroup& group : groups_) views_.push_back(group.view());
  }

  FdCopyParams params(int32_t device, uintptr_t stream, int route) const {
    return {{device, pointer(stream)}, FdRoute(route), views_.data(), int32_t(views_.size())};
  }

 private:
  std::vector<CheckedGroup> groups_;
  std::vector<FdCopyGroup> views_;
};

void copy_blocks(Self self, int32_t device, uintptr_t stream, int route,
                 const std::vector<Group>& groups, const std::string& src_name,
                 const std::string& dst_name) {
  const CheckedCopy copy(groups, src_name, dst_name);
  const FdCopyParams params = copy.params(device, stream, route);
  self.call<&Api::copy_blocks>(&params);
}

// Returns an event for each stage, or does nothing and returns none.
std::vector<uintptr_t> copy_in_stages(Self self, int32_t device, uintptr_t stream,
                                      uintptr_t watcher, const std::vector<int32_t>& ends,
                                      int route, const std::vector<Group>& groups,
                                      const std::string& src_name, const std::string& dst_name) {
  if (!self.api().copy_in_stages) return {};
  const CheckedCopy copy(groups, src_name, dst_name);
  const FdCopyParams params = copy.params(device, stream, route);
  std::vector<void*> events(ends.size());
  const FdCopyStages stages{ends.data(), int32_t(ends.size()), pointer(watcher), events.data()};
  int32_t started = 0;
  self.call<&Api::copy_in_stages>(&params, &stages, &started);
  std::vector<uintptr_t> handles;
  for (size_t i = 0; started && i < events.size(); ++i) handles.push_back(uintptr_t(events[i]));
  return handles;
}

// The address, shape, strides and item size of a BlockArray of fd_ops/runtime/blocks.py.
using Array = std::tuple<int64_t, std::vector<int64_t>, std::vector<int64_t>, int64_t>;

BlockArray borrow(const Array& array) {
  const auto& [address, shape, strides, item_bytes] = array;
  require(!shape.empty() && shape.size() == strides.size(), "each axis must have a stride");
  return {address, int(shape.size()), shape.data(), strides.data(), item_bytes};
}

CopyRow copy_row(const BlockArray& src, const BlockArray& dst) {
  require(src.item_bytes == dst.item_bytes &&
              std::equal(src.shape + 1, src.shape + src.rank, dst.shape + 1, dst.shape + dst.rank),
          "blocks can be copied only to blocks of the same shape and element size");
  CopyRow row{src.address, dst.address, *src.strides, *dst.strides, *src.shape, *dst.shape, {}};
  require(merge_axes(src, dst.strides, row.shape),
          "a copy's source and target must have at most two strided axes in a block between them");
  return row;
}

Int64Array copy_table(const std::vector<std::pair<Array, Array>>& pairs) {
  Int64Array table({pairs.size(), sizeof(CopyRow) / sizeof(int64_t)});
  auto* row = reinterpret_cast<CopyRow*>(table.mutable_data());
  for (const auto& [src, dst] : pairs) *row++ = copy_row(borrow(src), borrow(dst));
  return table;
}

// Whether an array of one list may share a byte with an array of another.
bool share_memory(const std::vector<std::vector<Array>>& lists) {
  std::vector<core::Tensor> seen;
  for (const std::vector<Array>& list : lists) {
    const size_t in_earlier_lists = seen.size();
    for (const Array& given : list) {
      const BlockArray array = borrow(given);
      seen.push_back(as_bytes(array, checked_block(array, "a tensor")));
      for (size_t i = 0; i < in_earlier_lists; ++i) {
        if (!separate(seen[i], seen.back())) return true;
      }
    }
  }
  return false;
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
  module.def("check_blocks", [](const Array& array, const std::string& name) {
    checked_block(borrow(array), name.c_str());
  });
  module.def("copy_table", copy_table);
  module.def("share_memory", share_memory);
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
                const std::string& dst_name) { CheckedCopy(groups, src_name, dst_name); });
  memory.def("copy_blocks", copy_blocks);
  memory.def("copy_in_stages", copy_in_stages);
  bind_streams(memory);
  bind_sharing(memory);
}

}  // namespace fd::python

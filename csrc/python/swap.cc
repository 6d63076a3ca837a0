// swap_cache_all_layers. It names every tensor of a cache, and the host link idles until they have
// been checked, so that is not done in Python.
#include <map>
#include <string>
#include <vector>

#include "python/bindings.h"
#include "python/bridge.h"
#include "python/checked_group.h"

namespace fd::python {
namespace {

// What cuda_host_alloc has handed out. The interpreter lock guards it.
class HostAllocations {
 public:
  struct Allocation {
    int64_t end;
    core::DeviceKind kind;
    py::object owner;  // the memory is freed with its last reference
  };

  void add(int64_t address, int64_t bytes, const std::string& kind, const py::object& owner) {
    by_address_.emplace(address, Allocation{address + bytes, core::device_kind(kind), owner});
  }

  // The owner goes only once the map is whole again: freeing lets other threads run.
  bool remove(int64_t address) { return !by_address_.extract(address).empty(); }

  // Null if there is none.
  const Allocation* around(int64_t address) const {
    auto after = by_address_.upper_bound(address);
    if (after == by_address_.begin()) return nullptr;
    const Allocation& before = (--after)->second;
    return address < before.end ? &before : nullptr;
  }

 private:
  std::map<int64_t, Allocation> by_address_;
};

struct Blocks {
  int64_t address, count, bytes_each;
};

// The tensors' blocks. `place` receives their device.
std::vector<Blocks> device_blocks(const Bridge& bridge, const py::list& tensors,
                                  core::Place& place) {
  std::vector<Blocks> found;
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
    int64_t bytes = core::size_of(tensor.dtype);
    for (int axis = 1; axis < tensor.rank; ++axis) bytes *= tensor.shape[axis];
    found.push_back({reinterpret_cast<intptr_t>(tensor.data), tensor.shape[0], bytes});
  }
  return found;
}

// The owner of `blocks`, which are at cpu_ptrs[index], if a device of that kind can copy them all.
py::object owner_of(const HostAllocations& allocations, const Blocks& blocks,
                    const py::list& cpu_ptrs, size_t index, core::DeviceKind kind) {
  const HostAllocations::Allocation* found = allocations.around(blocks.address);
  if (!found) {
    fail(FD_INVALID_ARGUMENT, "cpu_ptrs[", index, "] (",
         std::string(py::str("{:#x}").format(cpu_ptrs[index])),
         ") is not from cuda_host_alloc, or was freed");
  }
  require(kind == core::DeviceKind::kCpu || kind == found->kind, "cpu_ptrs[", index,
          "] was allocated for the ", core::name_of(found->kind),
          " device, but the tensors are on ", core::name_of(kind),
          ": call set_device before cuda_host_alloc");
  const int64_t room = (found->end - blocks.address) / blocks.bytes_each;
  require(blocks.count <= room, "cpu_ptrs[", index, "] has room for ", room, " blocks of ",
          blocks.bytes_each, " bytes, but max_cpu_blocks is ", blocks.count);
  return found->owner;
}

// -1, which is in no allocation, if it does not fit.
int64_t address_in(py::handle integer) {
  int overflow;
  return PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
}

void swap_tensors(const Bridge& bridge, const HostAllocations& allocations, const py::list& tensors,
                  const py::list& cpu_ptrs, int64_t max_cpu_blocks, const Int64Array& gpu_ids,
                  const Int64Array& cpu_ids, int64_t device_id, bool to_device) {
  core::Place place;
  const std::vector<Blocks> on_device = device_blocks(bridge, tensors, place);
  require(place.kind == core::DeviceKind::kCpu || device_id == place.index, "device_id must be ",
          place.index, ", where the tensors are, got ", device_id);

  std::vector<py::object> owners;  // held to the end, in case another thread frees them meanwhile
  std::vector<CopyRow> rows;
  for (size_t i = 0; i < on_device.size(); ++i) {
    const int64_t bytes = on_device[i].bytes_each;
    const Blocks on_host{address_in(cpu_ptrs[i]), max_cpu_blocks, bytes};
    owners.push_back(owner_of(allocations, on_host, cpu_ptrs, i, place.kind));
    const Blocks &src = to_device ? on_host : on_device[i],
                 &dst = to_device ? on_device[i] : on_host;
    rows.push_back({src.address, dst.address, bytes, bytes, bytes, src.count, dst.count});
  }
  const NamedIds gpu{gpu_ids, "gpu_ids"}, cpu{cpu_ids, "cpu_ids"};
  const CheckedGroup checked(rows, to_device ? cpu : gpu, to_device ? gpu : cpu);

  const FdCopyGroup group = checked.view();
  const FdQueue queue{place.index, bridge.current_stream(place)};
  const FdCopyParams params{queue, to_device ? FD_HOST_TO_DEVICE : FD_DEVICE_TO_HOST, &group, 1};
  const Memory memory(core::name_of(place.kind));
  const py::gil_scoped_release unlocked;
  memory.call_unlocked<&FdMemoryApi::copy_blocks>(&params);
  if (memory.api().synchronize) memory.call_unlocked<&FdMemoryApi::synchronize>(queue);
}

}  // namespace

void bind_swap(py::module_& module) {
  py::class_<HostAllocations>(module, "HostAllocations")
      .def(py::init<>())
      .def("add", &HostAllocations::add)
      .def("remove", &HostAllocations::remove);
  module.def("swap_tensors", swap_tensors);
}

}  // namespace fd::python

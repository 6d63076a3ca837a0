// swap_cache_all_layers. It names every tensor of a cache, and the host link idles until they have
// been checked, so that is not done in Python.
#include <map>
#include <string>
#include <vector>

#include "common/copy_shape.h"
#include "python/bindings.h"
#include "python/block_array.h"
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

// Copies from each tensor to a host whose address and size are still to be filled in. `place`
// receives the tensors' device.
std::vector<CopyRow> rows_from(const Bridge& bridge, const py::list& tensors, core::Place& place) {
  std::vector<CopyRow> rows(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string name = "tensors[" + std::to_string(i) + "]";
    const core::Tensor tensor = bridge.required(name.c_str(), tensors[i]);
    require(tensor.rank > 0 && !tensor.empty(), name, " must have an axis and an element");
    require(tensor.dtype != core::kOtherDtype, name, " must have a dtype that the ops take, got ",
            tensor.other_dtype);
    core::require_place(tensor, {&tensor});
    require(!tensor.read_only, name, " must be writable");
    if (i == 0) place = tensor.place;
    require(tensor.place == place, name, " must be on ", place, ", got ", tensor.place);

    const int64_t item_bytes = core::size_of(tensor.dtype);
    int64_t strides[core::kMaxRank];
    for (int axis = 0; axis < tensor.rank; ++axis)
      strides[axis] = tensor.strides[axis] * item_bytes;
    const BlockArray array{intptr_t(tensor.data), tensor.rank, tensor.shape, strides, item_bytes};
    const FdCopyShape shape = checked_block(array, name.c_str());
    rows[i] = {array.address, 0, strides[0], bytes_of(shape), tensor.shape[0], 0, shape};
  }
  return rows;
}

void reverse(CopyRow& row) {
  std::swap(row.src, row.dst);
  std::swap(row.src_stride, row.dst_stride);
  std::swap(row.src_blocks, row.dst_blocks);
  std::swap(row.shape.src_strides, row.shape.dst_strides);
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
  std::vector<CopyRow> rows = rows_from(bridge, tensors, place);
  require(place.kind == core::DeviceKind::kCpu || device_id == place.index, "device_id must be ",
          place.index, ", where the tensors are, got ", device_id);

  std::vector<py::object> owners;  // held to the end, in case another thread frees them meanwhile
  for (size_t i = 0; i < rows.size(); ++i) {
    CopyRow& row = rows[i];
    row.dst = address_in(cpu_ptrs[i]);
    row.dst_blocks = max_cpu_blocks;
    owners.push_back(
        owner_of(allocations, {row.dst, row.dst_blocks, row.dst_stride}, cpu_ptrs, i, place.kind));
    if (to_device) reverse(row);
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

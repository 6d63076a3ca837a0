// FastDeploy's swaps. They name every tensor of a cache, and the host link idles until those have
// been checked, so that is not done in Python.
#include <algorithm>
#include <map>
#include <string>
#include <utility>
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

void reverse(CopyRow& row) {
  std::swap(row.src, row.dst);
  std::swap(row.src_stride, row.dst_stride);
  std::swap(row.src_blocks, row.dst_blocks);
  std::swap(row.shape.src_strides, row.shape.dst_strides);
}

std::string indexed(const char* name, size_t index) {
  return name + ("[" + std::to_string(index) + "]");
}

// The part of an allocation from a pointer on.
struct HostRange {
  int64_t address, bytes;
};

// One swap, built from its tensors and then from their places on the host.
class Swap {
 public:
  Swap(const Bridge& bridge, const HostAllocations& allocations)
      : bridge_(bridge), allocations_(allocations) {}

  void add_tensor(const std::string& name, py::handle object) {
    const core::Tensor tensor = bridge_.required(name.c_str(), object);
    require(tensor.rank > 0 && !tensor.empty(), name, " must have an axis and an element");
    require(tensor.dtype != FD_OTHER_DTYPE, name, " must have a dtype that the ops take, got ",
            tensor.other_dtype);
    core::require_place(tensor, {&tensor});
    require(!tensor.read_only, name, " must be writable");
    if (rows_.empty()) place_ = tensor.place;
    require(tensor.place == place_, name, " must be on ", place_, ", got ", tensor.place);

    const int64_t item_bytes = core::size_of(tensor.dtype);
    int64_t strides[core::kMaxRank];
    for (int axis = 0; axis < tensor.rank; ++axis)
      strides[axis] = tensor.strides[axis] * item_bytes;
    const BlockArray array{intptr_t(tensor.data), tensor.rank, tensor.shape, strides, item_bytes};
    const FdCopyShape shape = checked_block(array, name.c_str());
    rows_.push_back({array.address, 0, strides[0], bytes_of(shape), tensor.shape[0], 0, shape});
  }

  void require_card(const char* name, int64_t card) const {
    require(place_.kind == core::DeviceKind::kCpu || card == place_.index, name, " must be ",
            place_.index, ", where the tensors are, got ", card);
  }

  // The host has `count` blocks of the tensor `index`, one after the other.
  void place_alone(size_t index, const std::string& name, py::handle pointer, int64_t count) {
    CopyRow& row = rows_[index];
    const HostRange range = hold(name, pointer);
    const int64_t room = range.bytes / row.dst_stride;
    require(count <= room, name, " has room for ", room, " blocks of ", row.dst_stride,
            " bytes, but max_cpu_blocks is ", count);
    row.dst = range.address;
    row.dst_blocks = count;
  }

  // A block on the host is that block of each tensor in turn. There are as many as fit.
  void place_together(const std::string& name, py::handle pointer) {
    auto [address, bytes] = hold(name, pointer);
    int64_t stride = 0;
    for (const CopyRow& row : rows_) stride += row.dst_stride;
    for (CopyRow& row : rows_) {
      row.dst = address;
      address += std::exchange(row.dst_stride, stride);
      row.dst_blocks = bytes / stride;
    }
  }

  void run(const Int64Array& gpu_ids, const Int64Array& cpu_ids, bool to_device, bool wait) {
    if (to_device) std::for_each(rows_.begin(), rows_.end(), reverse);
    const NamedIds gpu{gpu_ids, "gpu_ids"}, cpu{cpu_ids, "cpu_ids"};
    const CheckedGroup checked(rows_, to_device ? cpu : gpu, to_device ? gpu : cpu);

    const FdCopyGroup group = checked.view();
    const FdQueue queue{place_.index, bridge_.current_stream(place_)};
    const FdCopyParams params{queue, to_device ? FD_HOST_TO_DEVICE : FD_DEVICE_TO_HOST, &group, 1};
    const Memory memory(core::name_of(place_.kind));
    const py::gil_scoped_release unlocked;
    memory.call_unlocked<&FdMemoryApi::copy_blocks>(&params);
    if (wait && memory.api().synchronize) memory.call_unlocked<&FdMemoryApi::synchronize>(queue);
  }

 private:
  // Keeps the memory to the end of the swap, in case another thread frees it meanwhile.
  HostRange hold(const std::string& name, py::handle pointer) {
    int overflow;  // gives -1, which is in no allocation
    const int64_t address = PyLong_AsLongLongAndOverflow(pointer.ptr(), &overflow);
    const HostAllocations::Allocation* found = allocations_.around(address);
    if (!found) {
      fail(FD_INVALID_ARGUMENT, name, " (", std::string(py::str("{:#x}").format(pointer)),
           ") is not from cuda_host_alloc, or was freed");
    }
    require(place_.kind == core::DeviceKind::kCpu || place_.kind == found->kind, name,
            " was allocated for the ", core::name_of(found->kind),
            " device, but the tensors are on ", core::name_of(place_.kind),
            ": call set_device before cuda_host_alloc");
    owners_.push_back(found->owner);
    return {address, found->end - address};
  }

  const Bridge& bridge_;
  const HostAllocations& allocations_;
  core::Place place_;
  std::vector<CopyRow> rows_;  // to the host, until `run`
  std::vector<py::object> owners_;
};

void swap_all_layers(const Bridge& bridge, const HostAllocations& allocations,
                     const py::list& tensors, const py::list& cpu_ptrs, int64_t max_cpu_blocks,
                     const Int64Array& gpu_ids, const Int64Array& cpu_ids, int64_t device_id,
                     bool to_device) {
  Swap swap(bridge, allocations);
  for (size_t i = 0; i < tensors.size(); ++i) swap.add_tensor(indexed("tensors", i), tensors[i]);
  swap.require_card("device_id", device_id);
  for (size_t i = 0; i < tensors.size(); ++i) {
    swap.place_alone(i, indexed("cpu_ptrs", i), cpu_ptrs[i], max_cpu_blocks);
  }
  swap.run(gpu_ids, cpu_ids, to_device, true);
}

void swap_layer(const Bridge& bridge, const HostAllocations& allocations, py::handle cache,
                const py::int_& cpu_ptr, int64_t max_cpu_blocks, const Int64Array& gpu_ids,
                const Int64Array& cpu_ids, bool to_device, bool wait) {
  Swap swap(bridge, allocations);
  swap.add_tensor("cache", cache);
  swap.place_alone(0, "cpu_ptr", cpu_ptr, max_cpu_blocks);
  swap.run(gpu_ids, cpu_ids, to_device, wait);
}

void swap_layout(const Bridge& bridge, const HostAllocations& allocations, const py::list& tensors,
                 const py::int_& cpu_ptr, const Int64Array& gpu_ids, const Int64Array& cpu_ids,
                 int64_t rank, bool to_device) {
  Swap swap(bridge, allocations);
  for (size_t i = 0; i < tensors.size(); ++i) swap.add_tensor(indexed("tensors", i), tensors[i]);
  swap.require_card("rank", rank);
  swap.place_together("cpu_ptr", cpu_ptr);
  swap.run(gpu_ids, cpu_ids, to_device, true);
}

}  // namespace

void bind_swap(py::module_& module) {
  py::class_<HostAllocations>(module, "HostAllocations")
      .def(py::init<>())
      .def("add", &HostAllocations::add)
      .def("remove", &HostAllocations::remove);
  module.def("swap_all_layers", swap_all_layers);
  module.def("swap_layer", swap_layer);
  module.def("swap_layout", swap_layout);
}

}  // namespace fd::python

#include "python/bridge.h"

#include <atomic>
#include <iterator>
#include <memory>
#include <vector>

#include "common/error.h"
#include "core/loan.h"

namespace fd::python {
namespace {

// In the order of FdDtype.
constexpr dlpack::Dtype kDlpackDtypes[] = {{dlpack::kFloat, 32, 1},  {dlpack::kFloat, 16, 1},
                                           {dlpack::kBfloat, 16, 1}, {dlpack::kUInt, 8, 1},
                                           {dlpack::kInt, 32, 1},    {dlpack::kInt, 64, 1},
                                           {dlpack::kE4M3, 8, 1},    {dlpack::kInt, 8, 1}};

FdDtype dtype_of(dlpack::Dtype dtype) {
  for (size_t i = 0; i < std::size(kDlpackDtypes); ++i) {
    const dlpack::Dtype& known = kDlpackDtypes[i];
    if (known.code == dtype.code && known.bits == dtype.bits && known.lanes == dtype.lanes) {
      return static_cast<FdDtype>(i);
    }
  }
  return FD_OTHER_DTYPE;
}

std::vector<int64_t> integers(py::handle sequence) {
  std::vector<int64_t> values;
  for (py::handle value : sequence) values.push_back(value.cast<int64_t>());
  return values;
}

struct Export {
  dlpack::ManagedTensor managed;
  std::vector<int64_t> shape;
  py::object owner;
  Export* next_dropped = nullptr;
};

std::atomic<Export*> dropped_exports{nullptr};

// Needs the interpreter lock.
int release_dropped_exports(void* = nullptr) {
  for (Export* first = dropped_exports.exchange(nullptr); first;) {
    const std::unique_ptr<Export> released(first);
    first = released->next_dropped;
  }
  return 0;
}

// A framework may drop its tensor on any thread, after the interpreter has gone, or (Paddle) under
// a lock that dropping another tensor takes again. So the owner is released later, by Python's main
// thread. If its queue of pending calls is full, the next export or drop catches up.
void delete_export(dlpack::ManagedTensor* managed) {
  if (!Py_IsInitialized()) return;
  auto* dropped = static_cast<Export*>(managed->context);
  dropped->next_dropped = dropped_exports;
  while (!dropped_exports.compare_exchange_weak(dropped->next_dropped, dropped)) {
  }
  Py_AddPendingCall(release_dropped_exports, nullptr);
}

// A consumer renames the capsule when it takes over the export.
void delete_unused_capsule(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, "dltensor")) return;
  delete_export(static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor")));
}

}  // namespace

Bridge::Bridge(const py::object& framework, const py::object& exchange_api, bool checks_only)
    : checks_only(checks_only),
      framework_name_(py::str(framework.attr("name"))),
      tensor_type_(framework.attr("tensor_type")),
      describe_(framework.attr("describe")),
      empty_like_(framework.attr("empty_like")),
      current_stream_(framework.attr("current_stream")) {
  constexpr char kCapsuleName[] = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(exchange_api.ptr(), kCapsuleName)) return;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(exchange_api.ptr(), kCapsuleName));
  if (api->major_version == 1 && api->borrow) exchange_api_ = api;
}

core::Tensor Bridge::optional(const char* name, py::handle object) const {
  if (!object.is_none()) return required(name, object);
  core::Tensor absent;
  absent.name = name;
  return absent;
}

core::Tensor Bridge::required(const char* name, py::handle object) const {
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
    throw py::type_error(std::string(name) + " must be a " + framework_name_ +
                         " tensor like the first argument, got " + Py_TYPE(object.ptr())->tp_name);
  }
  core::Tensor tensor;
  tensor.name = name;
  tensor.present = true;
  if (!borrow(object, tensor)) describe(object, tensor);
  return tensor;
}

// Leaves every unusual tensor to describe(), which has the names for an error message.
bool Bridge::borrow(py::handle object, core::Tensor& tensor) const {
  if (!exchange_api_) return false;
  dlpack::Tensor view;
  if (exchange_api_->borrow(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  if (view.device_type == dlpack::kCuda) {
    tensor.place = {core::DeviceKind::kCuda, view.device_id};
  } else if (view.device_type != dlpack::kCpu) {
    return false;
  }
  tensor.data = static_cast<char*>(view.data) + view.byte_offset;
  tensor.dtype = dtype_of(view.dtype);
  tensor.set_layout(view.rank, view.shape, view.strides);
  return tensor.dtype != FD_OTHER_DTYPE;
}

void Bridge::describe(py::handle object, core::Tensor& tensor) const {
  py::object info;
  try {
    info = describe_(object);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    fail(FD_INVALID_ARGUMENT, tensor.name, ": ", std::string(py::str(error.value())));
  }
  const py::object device = info.attr("device");
  tensor.place = {core::device_kind(device.attr("kind").cast<std::string>()),
                  device.attr("index").cast<int32_t>()};
  tensor.data = reinterpret_cast<void*>(info.attr("address").cast<uintptr_t>());
  tensor.read_only = info.attr("read_only").cast<bool>();
  tensor.other_dtype = info.attr("dtype").cast<std::string>();
  tensor.dtype = core::dtype_named(tensor.other_dtype);
  const std::vector<int64_t> shape = integers(info.attr("shape"));
  const std::vector<int64_t> strides = integers(info.attr("strides"));
  tensor.set_layout(shape.size(), shape.data(),
                    strides.size() == shape.size() ? strides.data() : nullptr);
}

void* Bridge::current_stream(core::Place place) const {
  if (place.kind == core::DeviceKind::kCpu) return nullptr;
  if (exchange_api_ && place.kind == core::DeviceKind::kCuda) {
    void* stream = nullptr;
    if (exchange_api_->current_stream(dlpack::kCuda, place.index, &stream) != 0) {
      throw py::error_already_set();
    }
    return stream;
  }
  const py::str device = py::str("{}:{}").format(core::name_of(place.kind), place.index);
  return reinterpret_cast<void*>(current_stream_(device).cast<uintptr_t>());
}

py::object Bridge::allocate(py::handle like, std::initializer_list<int64_t> shape,
                            const char* dtype) const {
  py::tuple sizes(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) sizes[i] = py::int_(shape.begin()[i]);
  return dtype ? empty_like_(like, sizes, dtype) : empty_like_(like, sizes);
}

py::object to_dlpack(uintptr_t address, const py::sequence& shape, const std::string& dtype,
                     const std::string& kind, int32_t index, const py::object& owner) {
  release_dropped_exports();
  const FdDtype known = core::dtype_named(dtype);
  require(known != FD_OTHER_DTYPE, "cannot wrap memory of dtype ", dtype);
  require(kind == "cpu" || kind == "cuda", "cannot wrap memory of a ", kind, " device");
  auto result = std::make_unique<Export>(Export{{}, integers(shape), owner});
  dlpack::Tensor& tensor = result->managed.tensor;
  tensor.data = reinterpret_cast<void*>(address);
  tensor.device_type = kind == "cpu" ? dlpack::kCpu : dlpack::kCuda;
  tensor.device_id = index;
  tensor.rank = result->shape.size();
  tensor.dtype = kDlpackDtypes[known];
  tensor.shape = result->shape.data();
  result->managed.context = result.get();
  result->managed.deleter = delete_export;
  py::capsule capsule(&result->managed, "dltensor", delete_unused_capsule);
  result.release();
  return capsule;
}

void offer_loan(uintptr_t address, const py::object& owner) {
  release_dropped_exports();
  auto* loan = new Export{{}, {}, owner};
  loan->managed.context = loan;
  core::offer_loan(
      {reinterpret_cast<void*>(address), [loan](void*) { delete_export(&loan->managed); }});
}

}  // namespace fd::python

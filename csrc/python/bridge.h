// Between the tensors of one Python framework and core::Tensor.
#pragma once

#include <pybind11/pybind11.h>

#include "core/tensor.h"
#include "python/dlpack.h"

namespace fd::python {

namespace py = pybind11;

// Reads tensors through DLPack's C exchange API where the framework has one, which takes a few
// dozen nanoseconds each, and otherwise through the fd_ops.frameworks.Framework it was made from.
// Every method needs the interpreter lock.
class Bridge {
 public:
  Bridge(const py::object& framework, const py::object& exchange_api, bool checks_only);

  // The ops check their arguments and allocate their results, but run no kernel.
  const bool checks_only;

  // `name` is the argument's, and must outlive the result. None gives an absent tensor.
  core::Tensor optional(const char* name, py::handle object) const;
  core::Tensor required(const char* name, py::handle object) const;

  void* current_stream(core::Place place) const;
  // An uninitialised contiguous tensor on the device of `like`. No dtype means that of `like`.
  py::object allocate(py::handle like, std::initializer_list<int64_t> shape,
                      const char* dtype) const;

 private:
  bool borrow(py::handle object, core::Tensor& tensor) const;
  void describe(py::handle object, core::Tensor& tensor) const;

  std::string framework_name_;
  py::object tensor_type_, describe_, empty_like_, current_stream_;
  const dlpack::ExchangeApi* exchange_api_ = nullptr;
};

// A "dltensor" capsule over memory that `owner` keeps alive.
py::object to_dlpack(uintptr_t address, const py::sequence& shape, const std::string& dtype,
                     const std::string& kind, int32_t index, const py::object& owner);

// The same memory for the Paddle shim (core/loan.h), on the devices that DLPack does not know.
void offer_loan(uintptr_t address, const py::object& owner);

}  // namespace fd::python

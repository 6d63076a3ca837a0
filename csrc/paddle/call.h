// Between Paddle's tensors, streams and errors, and those of csrc/core.
#pragma once

#include <vector>

#include "common/error.h"
#include "core/ops.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

namespace fd::shim {

using paddle::DataType;
using paddle::Tensor;
using MaybeTensor = paddle::optional<Tensor>;

// In the order of FdDtype.
constexpr DataType kDataTypes[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16,
                                   DataType::UINT8,   DataType::INT32,   DataType::INT64};

inline core::Place place_of(const char* name, const phi::Place& place) {
  switch (place.GetType()) {
    case phi::AllocationType::CPU:
    case phi::AllocationType::GPUPINNED:
      return {};
#ifdef PADDLE_WITH_CUDA
    case phi::AllocationType::GPU:
      return {core::DeviceKind::kCuda, place.GetDeviceId()};
#endif
    default:
      fail(FD_INVALID_ARGUMENT, name, " is on ", place, ", which these Paddle ops do not serve");
  }
}

// Paddle hands an op contiguous tensors only: it copies the others first.
inline core::Tensor describe(const char* name, const Tensor* tensor) {
  core::Tensor result;
  result.name = name;
  if (!tensor || !tensor->defined()) return result;
  require(tensor->is_dense_tensor(), name, " must be a dense tensor");
  result.present = true;
  const auto& dims = tensor->dims();
  result.set_layout(dims.size(), dims.Get(), nullptr);
  for (size_t i = 0; i < std::size(kDataTypes); ++i) {
    if (tensor->dtype() == kDataTypes[i]) result.dtype = static_cast<FdDtype>(i);
  }
  if (result.dtype == core::kOtherDtype) result.other_dtype = DataTypeToString(tensor->dtype());
  if (result.empty()) return result;
  require(tensor->initialized(), name, " has a shape but no memory");
  result.data = const_cast<void*>(tensor->data());
  result.place = place_of(name, tensor->place());
  return result;
}

inline core::Tensor describe(const char* name, const Tensor& tensor) {
  return describe(name, &tensor);
}

inline core::Tensor describe(const char* name, const MaybeTensor& tensor) {
  return describe(name, tensor.get_ptr());
}

// Allocates one op's results beside its cache.
class Call final : public core::Caller {
 public:
  explicit Call(const Tensor& k_cache) : k_cache_(k_cache) {}

  void* current_stream([[maybe_unused]] core::Place place) override {
#ifdef PADDLE_WITH_CUDA
    if (place.kind == core::DeviceKind::kCuda) return k_cache_.stream();
#endif
    return nullptr;
  }

  void* allocate(core::Result which, std::initializer_list<int64_t> shape, FdDtype dtype) override {
    Tensor& tensor = results_[static_cast<int>(which)];
    tensor = empty(shape, kDataTypes[dtype]);
    return tensor.numel() > 0 ? tensor.data() : nullptr;
  }

  // An op must return each of its outputs, so one that was not asked for has no elements.
  Tensor result(core::Result which, DataType dtype) const {
    const Tensor& tensor = results_[static_cast<int>(which)];
    return tensor.defined() ? tensor : empty({0}, dtype);
  }

 private:
  Tensor empty(std::vector<int64_t> shape, DataType dtype) const {
    return paddle::experimental::empty(shape, dtype, k_cache_.place());
  }

  const Tensor& k_cache_;
  Tensor results_[3];
};

// Runs an op's body, and throws its errors as those that Python sees as ValueError, MemoryError
// and RuntimeError.
template <typename Body>
auto with_paddle_errors(Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    const auto code = error.status == FD_INVALID_ARGUMENT ? common::ErrorCode::INVALID_ARGUMENT
                      : error.status == FD_OUT_OF_MEMORY  ? common::ErrorCode::RESOURCE_EXHAUSTED
                                                          : common::ErrorCode::UNAVAILABLE;
    throw common::enforce::EnforceNotMet(common::ErrorSummary(code, std::string(error.what())),
                                         "fd_ops", 0);
  }
}

}  // namespace fd::shim

// Between Paddle's tensors, streams and errors, and those of csrc/core.
#pragma once

#include <algorithm>
#include <vector>

#include "common/error.h"
#include "core/ops.h"
#include "paddle/common/ddim.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

#ifdef PADDLE_WITH_CUDA
// Of gpu_info.h. That header, like the one for GetCurrentCUDAStream, needs cuBLAS's and cuDNN's.
namespace phi::backends::gpu {
int GetCurrentDeviceId();
void SetDeviceId(int device_id);
}  // namespace phi::backends::gpu
#else
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#endif

namespace fd::shim {

using paddle::DataType;
using paddle::Tensor;

// In the order of FdDtype.
constexpr DataType kDataTypes[] = {DataType::FLOAT32,       DataType::FLOAT16, DataType::BFLOAT16,
                                   DataType::UINT8,         DataType::INT32,   DataType::INT64,
                                   DataType::FLOAT8_E4M3FN, DataType::INT8};

inline bool is_pinned(const phi::Place& place) {
  return place.GetType() == phi::AllocationType::GPUPINNED ||
         place.GetType() == phi::AllocationType::XPUPINNED;
}

// A build of Paddle serves one kind of card. Iluvatar's is the CPU's build with a plugin.
#ifdef PADDLE_WITH_CUDA
constexpr core::DeviceKind kCard = core::DeviceKind::kCuda;

inline bool is_card(const phi::Place& place) { return place.GetType() == phi::AllocationType::GPU; }

// Tensor::stream() is that of the current card, wherever the tensor is.
inline void* stream_of(const Tensor& tensor) {
  namespace gpu = phi::backends::gpu;
  const int current = gpu::GetCurrentDeviceId(), own = tensor.place().GetDeviceId();
  if (own == current) return tensor.stream();
  gpu::SetDeviceId(own);
  void* stream = tensor.stream();
  gpu::SetDeviceId(current);
  return stream;
}
#else
constexpr core::DeviceKind kCard = core::DeviceKind::kIluvatar;

inline bool is_card(const phi::Place& place) {
  return place.GetType() == phi::AllocationType::CUSTOM && place.GetDeviceType() == "iluvatar_gpu";
}

inline void* stream_of(const Tensor& tensor) {
  auto& contexts = paddle::experimental::DeviceContextPool::Instance();
  return contexts.Get<phi::AllocationType::CUSTOM>(tensor.place())->stream();
}
#endif

inline core::Place place_of(const char* name, const phi::Place& place) {
  if (place.GetType() == phi::AllocationType::CPU || is_pinned(place)) return {};
  require(is_card(place), name, " is on ", place, ", which these Paddle ops do not serve");
  return {kCard, place.GetDeviceId()};
}

// Paddle hands an op contiguous tensors only: it copies the others first.
inline core::Tensor describe(const char* name, const Tensor& tensor) {
  core::Tensor result;
  result.name = name;
  if (!tensor.defined()) return result;
  require(tensor.is_dense_tensor(), name, " must be a dense tensor");
  result.present = true;
  const auto& dims = tensor.dims();
  result.set_layout(dims.size(), dims.Get(), nullptr);
  const DataType* known = std::find(std::begin(kDataTypes), std::end(kDataTypes), tensor.dtype());
  if (known != std::end(kDataTypes)) {
    result.dtype = static_cast<FdDtype>(known - kDataTypes);
  } else {
    result.other_dtype = DataTypeToString(tensor.dtype());
  }
  if (result.empty()) return result;
  require(tensor.initialized(), name, " has a shape but no memory");
  result.data = const_cast<void*>(tensor.data());
  result.place = place_of(name, tensor.place());
  return result;
}

// The inputs of one call, taken in order, and the results that it allocates beside its cache.
// It reads Paddle's context itself, because PD_KERNEL would pass an optional input that is empty or
// has lost its memory as if it had been left out.
class Call final : public core::Caller {
 public:
  Call(paddle::CustomOpKernelContext& context, size_t k_cache_index)
      : context_(context), k_cache_(context.InputAt(k_cache_index)) {}

  const Tensor& next() { return context_.InputAt(taken_++); }
  core::Tensor optional(const char* name) override { return describe(name, next()); }
  core::Tensor required(const char* name) override {
    core::Tensor tensor = optional(name);
    require(tensor.present, name, " must be a tensor, got None");
    return tensor;
  }

  const std::vector<paddle::any>& attributes() const { return context_.Attrs(); }
  template <typename T>
  const T& attribute(size_t index) const {
    return paddle::any_cast<const T&>(attributes().at(index));
  }

  void* current_stream(core::Place place) override {
    return place.kind == kCard ? stream_of(k_cache_) : nullptr;
  }

  void* allocate(core::Result which, std::initializer_list<int64_t> shape, FdDtype dtype) override {
    Tensor& tensor = results_[static_cast<int>(which)];
    tensor = empty(shape, dtype);
    return tensor.numel() > 0 ? tensor.data() : nullptr;
  }

  // An op must set each of its outputs, so one that was not asked for has no elements.
  Tensor result(core::Result which, FdDtype dtype) const {
    const Tensor& tensor = results_[static_cast<int>(which)];
    return tensor.defined() ? tensor : empty({0}, dtype);
  }

  // The index counts the outputs that are not in place.
  void set_output(size_t index, const Tensor& tensor) {
    paddle::AssignTensorImpl(tensor, context_.AllMutablePlainOutput()->at(index));
  }

 private:
  Tensor empty(std::vector<int64_t> shape, FdDtype dtype) const {
    const phi::Place place = is_pinned(k_cache_.place()) ? phi::CPUPlace() : k_cache_.place();
    return paddle::experimental::empty(shape, kDataTypes[dtype], place);
  }

  paddle::CustomOpKernelContext& context_;
  const Tensor& k_cache_;
  size_t taken_ = 0;
  Tensor results_[core::kNumResults];
};

// An op's kernel. Its errors become those that Python sees as ValueError, MemoryError and
// RuntimeError.
template <void (*body)(Call&), size_t k_cache_index = 1>
void kernel(paddle::CustomOpKernelContext* context) {
  try {
    Call call(*context, k_cache_index);
    body(call);
  } catch (const Error& error) {
    const auto code = error.status == FD_INVALID_ARGUMENT ? common::ErrorCode::INVALID_ARGUMENT
                      : error.status == FD_OUT_OF_MEMORY  ? common::ErrorCode::RESOURCE_EXHAUSTED
                                                          : common::ErrorCode::UNAVAILABLE;
    // Anything but a std::string would be taken for printf arguments.
    const common::ErrorSummary summary(code, std::string(error.what()));
    throw common::enforce::EnforceNotMet(summary, "fd_ops", 0);
  }
}

}  // namespace fd::shim

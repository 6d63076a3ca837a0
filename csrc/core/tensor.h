// A tensor of any framework, as the ops see it, and the checks that they share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "core/device.h"
#include "fd_ops/types.h"

namespace fd::core {

constexpr int kMaxRank = 4;

const char* name_of(FdDtype dtype);
FdDtype dtype_named(std::string_view name);
int64_t size_of(FdDtype dtype);

// Borrows the memory. An optional argument that was left out has only its name.
struct Tensor {
  const char* name = "";
  bool present = false;
  bool read_only = false;
  void* data = nullptr;
  Place place;
  FdDtype dtype = FD_OTHER_DTYPE;
  std::string other_dtype;  // the framework's name for it, if dtype is FD_OTHER_DTYPE
  int rank = 0;
  int64_t shape[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};  // in elements

  explicit operator bool() const { return present; }
  bool empty() const;
  // Null strides mean row-major. The stride of an axis that is never stepped along is arbitrary in
  // most frameworks, and becomes the row-major one.
  void set_layout(int rank, const int64_t* shape, const int64_t* strides);
};

// One axis of an expected shape: any size, or the given one.
struct Axis {
  const char* name;
  int64_t size = -1;
};

using Tensors = std::initializer_list<const Tensor*>;

// Each check throws fd::Error with the argument, what was expected and what came.
// The tensor is present, has these axes, and each size fits an int32.
void require_shape(const Tensor& tensor, std::initializer_list<Axis> axes);
void require_dtype(const Tensor& tensor, std::initializer_list<FdDtype> allowed);
// `reason` follows the list of dtypes.
[[noreturn]] void refuse_dtype(const Tensor& tensor, const std::vector<FdDtype>& allowed,
                               const std::string& reason = "");
void require_same_dtype(const Tensor& tensor, const Tensor& like);
void require_contiguous(const Tensor& tensor);
void require_contiguous_rows(const Tensor& tensor);
// The strides of a cache tensor, or with three axes of its scales, are those of an FdPaged.
void require_paged(const Tensor& tensor);
// `needed` says whether the tensor must be given or left out, and `reason` completes "because".
void require_presence(const Tensor& tensor, bool needed, const char* reason);
// Absent tensors pass the next two. Every tensor has aligned memory on the device of `like`.
void require_place(const Tensor& like, Tensors tensors);
// Every output is writable, and shares no element with itself, another output or an input.
void require_separate(Tensors outputs, Tensors inputs);

}  // namespace fd::core

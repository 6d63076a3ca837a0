#include "core/tensor.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <sstream>

#include "common/error.h"
#include "core/overlap.h"

namespace fd::core {
namespace {

struct DtypeInfo {
  const char* name;
  int64_t size;
};

// In the order of FdDtype.
constexpr DtypeInfo kDtypes[] = {{"float32", 4}, {"float16", 2}, {"bfloat16", 2},      {"uint8", 1},
                                 {"int32", 4},   {"int64", 8},   {"float8_e4m3fn", 1}, {"int8", 1}};

std::string dtype_text(const Tensor& tensor) {
  return tensor.dtype == FD_OTHER_DTYPE ? tensor.other_dtype : name_of(tensor.dtype);
}

std::string list_text(const int64_t* values, int count) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(values[i]);
  return text + "]";
}

[[noreturn]] void refuse_shape(const Tensor& tensor, std::initializer_list<Axis> axes) {
  std::ostringstream expected;
  for (const Axis& axis : axes) {
    expected << (&axis == axes.begin() ? "" : ", ") << axis.name;
    if (axis.size >= 0) expected << '=' << axis.size;
  }
  fail(FD_INVALID_ARGUMENT, tensor.name, " must have shape [", expected.str(), "], got ",
       tensor ? list_text(tensor.shape, tensor.rank) : "None");
}

[[noreturn]] void refuse_strides(const Tensor& tensor, const std::string& expected) {
  fail(FD_INVALID_ARGUMENT, tensor.name, " must ", expected, ", got shape ",
       list_text(tensor.shape, tensor.rank), " with strides ",
       list_text(tensor.strides, tensor.rank));
}

bool is_contiguous(const Tensor& tensor) {
  int64_t row_major = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    if (tensor.strides[i] != row_major) return false;
    row_major *= tensor.shape[i];
  }
  return true;
}

void require_apart(const Tensor& output, const Tensor& other) {
  require(!other || !overlap(output, other), output.name,
          " is written, so it must not share memory with ", other.name);
}

void require_forward(const Tensor& tensor) {
  if (*std::min_element(tensor.strides, tensor.strides + tensor.rank) < 0) {
    refuse_strides(tensor, "have no negative stride");
  }
}

}  // namespace

const char* name_of(FdDtype dtype) { return kDtypes[dtype].name; }

FdDtype dtype_named(std::string_view name) {
  for (size_t i = 0; i < std::size(kDtypes); ++i) {
    if (name == kDtypes[i].name) return static_cast<FdDtype>(i);
  }
  return FD_OTHER_DTYPE;
}

int64_t size_of(FdDtype dtype) { return dtype == FD_OTHER_DTYPE ? 1 : kDtypes[dtype].size; }

bool Tensor::empty() const { return std::find(shape, shape + rank, 0) != shape + rank; }

void Tensor::set_layout(int new_rank, const int64_t* new_shape, const int64_t* new_strides) {
  require(new_rank <= kMaxRank, name, " must have at most ", kMaxRank, " axes, got ", new_rank);
  rank = new_rank;
  std::copy_n(new_shape, rank, shape);
  const bool strided = new_strides && !empty();
  int64_t row_major = 1;
  for (int i = rank - 1; i >= 0; --i) {
    strides[i] = strided && shape[i] > 1 ? new_strides[i] : row_major;
    row_major *= shape[i];
  }
}

void require_shape(const Tensor& tensor, std::initializer_list<Axis> axes) {
  if (!tensor || tensor.rank != static_cast<int>(axes.size())) refuse_shape(tensor, axes);
  const int64_t* size = tensor.shape;
  for (const Axis& axis : axes) {
    if (axis.size >= 0 && *size != axis.size) refuse_shape(tensor, axes);
    require(*size <= std::numeric_limits<int32_t>::max(), tensor.name, " must have ", axis.name,
            " below 2^31, got ", *size);
    ++size;
  }
}

void require_dtype(const Tensor& tensor, std::initializer_list<FdDtype> allowed) {
  if (std::find(allowed.begin(), allowed.end(), tensor.dtype) != allowed.end()) return;
  refuse_dtype(tensor, allowed);
}

void refuse_dtype(const Tensor& tensor, const std::vector<FdDtype>& allowed,
                  const std::string& reason) {
  std::string expected;
  for (const FdDtype& dtype : allowed) {
    if (!expected.empty()) expected += &dtype == &allowed.back() ? " or " : ", ";
    expected += name_of(dtype);
  }
  fail(FD_INVALID_ARGUMENT, tensor.name, " must have dtype ", expected, reason, ", got ",
       dtype_text(tensor));
}

void require_same_dtype(const Tensor& tensor, const Tensor& like) {
  if (tensor.dtype == like.dtype) return;
  fail(FD_INVALID_ARGUMENT, tensor.name, " must have the dtype of ", like.name, ", ",
       dtype_text(like), ", got ", dtype_text(tensor));
}

void require_contiguous(const Tensor& tensor) {
  if (!is_contiguous(tensor)) refuse_strides(tensor, "be contiguous");
}

void require_contiguous_rows(const Tensor& tensor) {
  if (tensor.strides[tensor.rank - 1] != 1) {
    refuse_strides(tensor, "be contiguous in its last axis");
  }
  require_forward(tensor);
}

void require_paged(const Tensor& tensor) {
  if (is_contiguous(tensor)) return;
  const bool has_rows = tensor.rank == 4;
  has_rows ? require_contiguous_rows(tensor) : require_forward(tensor);
  if (overlaps_itself(tensor)) refuse_strides(tensor, "not overlap itself");
  if (!has_rows) return;
  const int64_t size = size_of(tensor.dtype), alignment = tensor.shape[3] * size % 16 ? 8 : 16;
  if ((tensor.strides[0] | tensor.strides[1] | tensor.strides[2]) * size % alignment) {
    refuse_strides(tensor, "have block, head and token strides that are multiples of " +
                               std::to_string(alignment) + " bytes");
  }
  const auto excess = reinterpret_cast<uintptr_t>(tensor.data) % alignment;
  require(excess == 0, tensor.name, " is a strided view, so it must start at a multiple of ",
          alignment, " bytes, but is ", excess, " bytes past one");
}

void require_presence(const Tensor& tensor, bool needed, const char* reason) {
  require(tensor.present == needed, tensor.name, needed ? " is required" : " must be None",
          " because ", reason);
}

void require_place(const Tensor& like, Tensors tensors) {
  for (const Tensor* tensor : tensors) {
    if (!*tensor || tensor->empty()) continue;
    require(tensor->place == like.place, tensor->name, " must be on the device of ", like.name,
            ", ", like.place, ", got ", tensor->place);
    require(tensor->data != nullptr, tensor->name, " has a shape but no memory");
    const int64_t size = size_of(tensor->dtype);
    require((reinterpret_cast<intptr_t>(tensor->data) & (size - 1)) == 0, tensor->name,
            " must be aligned to ", size, " bytes, got address ", tensor->data);
  }
}

void require_separate(Tensors outputs, Tensors inputs) {
  for (const Tensor* const& output : outputs) {
    if (!*output) continue;
    require(!output->read_only, output->name, " must be writable, got a read-only array");
    if (!is_contiguous(*output) && overlaps_itself(*output)) {
      refuse_strides(*output, "not overlap itself, as it is written");
    }
    for (auto later = &output + 1; later != outputs.end(); ++later) require_apart(*output, **later);
    for (const Tensor* input : inputs) require_apart(*output, *input);
  }
}

}  // namespace fd::core

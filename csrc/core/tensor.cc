#include "core/tensor.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <sstream>

#include "common/error.h"

namespace fd::core {
namespace {

struct DtypeInfo {
  const char* name;
  int64_t size;
};

// In the order of FdDtype.
constexpr DtypeInfo kDtypes[] = {{"float32", 4}, {"float16", 2}, {"bfloat16", 2},
                                 {"uint8", 1},   {"int32", 4},   {"int64", 8}};

std::string dtype_text(const Tensor& tensor) {
  return tensor.dtype == kOtherDtype ? tensor.other_dtype : name_of(tensor.dtype);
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

[[noreturn]] void refuse_strides(const Tensor& tensor, const char* expected) {
  fail(FD_INVALID_ARGUMENT, tensor.name, " must ", expected, ", got shape ",
       list_text(tensor.shape, tensor.rank), " with strides ",
       list_text(tensor.strides, tensor.rank));
}

// Bytes from the first element to the end of the last. With a period, axes whose stride is a
// multiple of it are left out, which gives the reach of the addresses modulo that period.
int64_t reach(const Tensor& tensor, int64_t period = 0) {
  const int64_t size = size_of(tensor.dtype);
  int64_t bytes = size;
  for (int i = 0; i < tensor.rank; ++i) {
    const int64_t stride = tensor.strides[i] * size;
    if (period == 0 || stride % period != 0) bytes += (tensor.shape[i] - 1) * stride;
  }
  return bytes;
}

// Never misses a shared element. Slices of one fused tensor interleave without sharing any: they
// occupy different parts of each period, the period being one of their strides.
bool may_overlap(const Tensor& a, const Tensor& b) {
  const int64_t gap = reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data);
  if (gap < 0) return may_overlap(b, a);
  if (gap >= reach(a) || a.empty() || b.empty()) return false;
  for (const Tensor* tensor : {&a, &b}) {
    for (int i = 0; i < tensor->rank; ++i) {
      const int64_t period = tensor->strides[i] * size_of(tensor->dtype);
      if (period == 0) continue;
      const int64_t offset = gap % period;
      if (offset >= reach(a, period) && offset + reach(b, period) <= period) return false;
    }
  }
  return true;
}

// False if each axis steps over everything that the axes with smaller strides reach.
bool may_overlap_itself(const Tensor& tensor) {
  for (int i = 0; i < tensor.rank; ++i) {
    int64_t inner = 1;
    for (int j = 0; j < tensor.rank; ++j) {
      if (j != i && tensor.strides[j] <= tensor.strides[i]) {
        inner += (tensor.shape[j] - 1) * tensor.strides[j];
      }
    }
    if (tensor.shape[i] > 1 && tensor.strides[i] < inner) return !tensor.empty();
  }
  return false;
}

void require_apart(const Tensor& output, Tensors others) {
  for (const Tensor* other : others) {
    require(other == &output || !*other || !may_overlap(output, *other), output.name,
            " is written, so it must not share memory with ", other->name);
  }
}

}  // namespace

const char* name_of(FdDtype dtype) { return kDtypes[dtype].name; }

FdDtype dtype_named(std::string_view name) {
  for (size_t i = 0; i < std::size(kDtypes); ++i) {
    if (name == kDtypes[i].name) return static_cast<FdDtype>(i);
  }
  return kOtherDtype;
}

int64_t size_of(FdDtype dtype) { return dtype == kOtherDtype ? 1 : kDtypes[dtype].size; }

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
  std::string expected;
  for (const FdDtype& dtype : allowed) {
    if (!expected.empty()) expected += &dtype + 1 == allowed.end() ? " or " : ", ";
    expected += name_of(dtype);
  }
  fail(FD_INVALID_ARGUMENT, tensor.name, " must have dtype ", expected, ", got ",
       dtype_text(tensor));
}

void require_same_dtype(const Tensor& tensor, const Tensor& like) {
  if (tensor.dtype == like.dtype) return;
  fail(FD_INVALID_ARGUMENT, tensor.name, " must have the dtype of ", like.name, ", ",
       dtype_text(like), ", got ", dtype_text(tensor));
}

void require_contiguous(const Tensor& tensor) {
  int64_t row_major = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    if (tensor.strides[i] != row_major) refuse_strides(tensor, "be contiguous");
    row_major *= tensor.shape[i];
  }
}

void require_contiguous_rows(const Tensor& tensor) {
  const int64_t* last = tensor.strides + tensor.rank - 1;
  if (*last != 1) refuse_strides(tensor, "be contiguous in its last axis");
  if (*std::min_element(tensor.strides, last + 1) < 0) {
    refuse_strides(tensor, "have no negative stride");
  }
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
  for (const Tensor* output : outputs) {
    if (!*output) continue;
    require(!output->read_only, output->name, " must be writable, got a read-only array");
    if (may_overlap_itself(*output))
      refuse_strides(*output, "not overlap itself, as it is written");
    require_apart(*output, outputs);
    require_apart(*output, inputs);
  }
}

}  // namespace fd::core

// Tensors [num_blocks, ...] of any strides, and the shape of a copy between two of them.
#pragma once

#include <string>

#include "common/error.h"
#include "core/tensor.h"
#include "fd_ops/memory.h"

namespace fd::python {

// Borrows its shape and its strides, which count bytes.
struct BlockArray {
  int64_t address;
  int rank;
  const int64_t* shape;
  const int64_t* strides;
  int64_t item_bytes;
};

// Merges the axes of a block that follow each other in both arrays, whose shapes agree. Null
// strides mean a contiguous block. False if more axes remain than an FdCopyShape has.
inline bool merge_axes(const BlockArray& src, const int64_t* dst_strides, FdCopyShape& merged) {
  merged = {src.item_bytes, {1, 1}, {}, {}};
  int outer = 2;  // the first of merged's axes in use
  int64_t inner_bytes = src.item_bytes;
  const auto continues = [&](int axis, int64_t from, int64_t to) {
    return from == merged.sizes[axis] * merged.src_strides[axis] &&
           to == merged.sizes[axis] * merged.dst_strides[axis];
  };
  for (int axis = src.rank - 1; axis > 0; inner_bytes *= src.shape[axis--]) {
    const int64_t size = src.shape[axis], from = src.strides[axis];
    const int64_t to = dst_strides ? dst_strides[axis] : inner_bytes;
    if (size == 1) continue;
    if (from == merged.run_bytes && to == merged.run_bytes) {
      merged.run_bytes *= size;
    } else if (outer < 2 && continues(outer, from, to)) {
      merged.sizes[outer] *= size;
    } else if (outer-- == 0) {
      return false;
    } else {
      merged.sizes[outer] = size, merged.src_strides[outer] = from, merged.dst_strides[outer] = to;
    }
  }
  // In two token-major blocks the run has taken in the heads, and goes on through the tokens.
  if (outer == 1 && merged.src_strides[1] == merged.run_bytes &&
      merged.dst_strides[1] == merged.run_bytes) {
    merged = {merged.run_bytes * merged.sizes[1], {1, 1}, {}, {}};
  }
  return true;
}

// The array's memory as bytes, in the four axes that `block` gives it as a source.
inline core::Tensor as_bytes(const BlockArray& array, const FdCopyShape& block) {
  const int64_t shape[] = {array.shape[0], block.sizes[0], block.sizes[1], block.run_bytes};
  const int64_t strides[] = {array.strides[0], block.src_strides[0], block.src_strides[1], 1};
  core::Tensor bytes;
  bytes.present = true;
  bytes.data = reinterpret_cast<void*>(array.address);
  bytes.dtype = FD_UINT8;
  bytes.set_layout(4, shape, strides);
  return bytes;
}

// Whether `a` shares no byte with itself or with `b`, which may be absent.
inline bool separate(const core::Tensor& a, const core::Tensor& b) try {
  core::require_separate({&a}, {&b});
  return true;
} catch (const Error&) {
  return false;
}

// The copy of one of its blocks to a contiguous one. Throws if the array cannot be served.
inline FdCopyShape checked_block(const BlockArray& array, const char* name) {
  const auto refuse = [&](const char* expected) {
    std::string shape, strides;
    for (int i = 0; i < array.rank; ++i) {
      shape += (i ? ", " : "") + std::to_string(array.shape[i]);
      strides += (i ? ", " : "") + std::to_string(array.strides[i] / array.item_bytes);
    }
    fail(FD_INVALID_ARGUMENT, name, " must ", expected, ", got shape [", shape, "] with strides [",
         strides, "]");
  };
  for (int i = 0; i < array.rank; ++i) {
    if (array.shape[i] > 1 && array.strides[i] < 0) refuse("have no negative stride");
  }
  FdCopyShape block;
  if (!merge_axes(array, nullptr, block)) refuse("have at most two strided axes in a block");
  if (!separate(as_bytes(array, block), {})) refuse("not overlap itself");
  return block;
}

}  // namespace fd::python

// What the devices ask about an FdCopyShape.
#pragma once

#include <cstring>

#include "fd_ops/memory.h"

namespace fd {

inline int64_t bytes_of(const FdCopyShape& shape) {
  return shape.sizes[0] * shape.sizes[1] * shape.run_bytes;
}

inline bool is_one_run(const FdCopyShape& shape) { return shape.sizes[0] * shape.sizes[1] == 1; }

// Calls copy(offset in the source block, offset in the destination block) for each run.
template <typename Copy>
void for_each_run(const FdCopyShape& shape, Copy&& copy) {
  for (int64_t i = 0; i < shape.sizes[0]; ++i) {
    for (int64_t j = 0; j < shape.sizes[1]; ++j) {
      copy(i * shape.src_strides[0] + j * shape.src_strides[1],
           i * shape.dst_strides[0] + j * shape.dst_strides[1]);
    }
  }
}

inline void copy_block_on_host(const FdCopyShape& shape, const char* src, char* dst) {
  for_each_run(
      shape, [&](int64_t from, int64_t to) { std::memcpy(dst + to, src + from, shape.run_bytes); });
}

}  // namespace fd

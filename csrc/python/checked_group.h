// What FdCopyGroup asks its caller to check.
#pragma once

#include <pybind11/numpy.h>

#include <algorithm>
#include <climits>
#include <string_view>
#include <vector>

#include "python/memory.h"

namespace fd::python {

using Int64Array = py::array_t<int64_t, py::array::c_style>;

// An FdCopyTensor, and how many blocks its two arrays have.
struct CopyRow {
  int64_t src, dst, src_stride, dst_stride, src_blocks, dst_blocks;
  FdCopyShape shape;
};

struct NamedIds {
  const Int64Array& ids;
  std::string_view name;
};

// A group whose ids are in range, and whose result does not depend on the order of its copies.
class CheckedGroup {
 public:
  CheckedGroup(const std::vector<CopyRow>& rows, NamedIds src, NamedIds dst) {
    require(src.ids.size() == dst.ids.size(), src.name, " and ", dst.name,
            " must be equally long, got ", src.ids.size(), " and ", dst.ids.size());
    int64_t src_blocks = rows.empty() ? 0 : INT_MAX, dst_blocks = src_blocks;
    bool in_place = false;
    tensors_.reserve(rows.size());
    for (const CopyRow& row : rows) {
      tensors_.push_back(
          {pointer(row.src), pointer(row.dst), row.src_stride, row.dst_stride, row.shape});
      src_blocks = std::min(src_blocks, row.src_blocks);
      dst_blocks = std::min(dst_blocks, row.dst_blocks);
      in_place |= row.src == row.dst;
    }
    src_ids_ = in_range(src, src_blocks);
    dst_ids_ = in_range(dst, dst_blocks);

    std::vector<bool> written(dst_ids_.empty() ? 0 : dst_blocks);
    for (const int32_t id : dst_ids_) {
      require(!written[id], dst.name, " must not repeat, got block ", id, " twice");
      written[id] = true;
    }
    for (size_t i = 0; in_place && i < src_ids_.size(); ++i) {
      require(src_ids_[i] >= dst_blocks || !written[src_ids_[i]], "block ", src_ids_[i],
              " of one tensor is in both ", src.name, " and ", dst.name);
    }
  }

  FdCopyGroup view() const {
    return {tensors_.data(), src_ids_.data(), dst_ids_.data(), int32_t(tensors_.size()),
            int32_t(src_ids_.size())};
  }

 private:
  static std::vector<int32_t> in_range(NamedIds given, int64_t limit) {
    std::vector<int32_t> ids(given.ids.size());
    const int64_t* data = given.ids.data();
    for (size_t i = 0; i < ids.size(); ++i) {
      require(0 <= data[i] && data[i] < limit, given.name, "[", i, "] is ", data[i],
              ", but there are ", limit, " blocks");
      ids[i] = data[i];
    }
    return ids;
  }

  std::vector<FdCopyTensor> tensors_;
  std::vector<int32_t> src_ids_, dst_ids_;
};

}  // namespace fd::python

// The table of a CopyJob, as the host builds it.
#pragma once

#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "common/copy_shape.h"
#include "common/error.h"
#include "cuda/copy_chunks.cuh"

namespace fd::cuda {

inline bool has_strides(const FdCopyParams& params) {
  return std::any_of(params.groups, params.groups + params.num_groups, [](const FdCopyGroup& g) {
    return std::any_of(g.tensors, g.tensors + g.num_tensors,
                       [](const FdCopyTensor& tensor) { return !is_one_run(tensor.shape); });
  });
}

struct CopyTable {
  explicit CopyTable(const FdCopyParams& params) {
    std::vector<CopySpan> spans;
    std::vector<int2> pairs;
    const bool strided = has_strides(params);
    for (int g = 0; g < params.num_groups; ++g) {
      const FdCopyGroup& group = params.groups[g];
      for (int t = 0; t < group.num_tensors; ++t) {
        const FdCopyTensor& tensor = group.tensors[t];
        const int64_t block_bytes = bytes_of(tensor.shape);
        const uint32_t first = num_chunks();
        const int64_t end = first + int64_t(group.num_ids) * chunks_in(block_bytes);
        require(end <= INT_MAX, "too many blocks for one copy");
        chunks_before.push_back(end);
        if (end == first) continue;
        spans.push_back({static_cast<const char*>(tensor.src), static_cast<char*>(tensor.dst),
                         tensor.src_stride, tensor.dst_stride, block_bytes, first, uint32_t(end),
                         uint32_t(pairs.size()),
                         strided ? share(strides_of(tensor, params.route)) : 0});
      }
      pairs.resize(pairs.size() + group.num_ids);
      std::transform(group.src_ids, group.src_ids + group.num_ids, group.dst_ids,
                     pairs.end() - group.num_ids, [](int src, int dst) { return int2{src, dst}; });
    }
    num_spans = spans.size();
    append(spans);
    append(strides);
    append(pairs);
  }

  uint32_t num_chunks() const { return chunks_before.back(); }

  CopyJob job(const char* on_device) const {
    return {on_device, num_spans, uint32_t(strides.size()), num_chunks()};
  }

  // Layers are alike, so each kind of strides is listed once. Returns CopySpan::strides.
  uint32_t share(const CopyStrides& wanted) {
    for (size_t i = 0; i < strides.size(); ++i) {
      if (std::memcmp(&strides[i], &wanted, sizeof wanted) == 0) return i;
    }
    strides.push_back(wanted);
    return strides.size() - 1;
  }

  // Returns the offset of the items in `bytes`.
  template <typename Item>
  size_t append(const std::vector<Item>& items) {
    const size_t offset = bytes.size();
    const char* data = reinterpret_cast<const char*>(items.data());
    bytes.insert(bytes.end(), data, data + items.size() * sizeof(Item));
    return offset;
  }

  std::vector<char> bytes;
  uint32_t num_spans;
  std::vector<CopyStrides> strides;
  std::vector<uint32_t> chunks_before{0};  // each tensor of each group, then the end
};

}  // namespace fd::cuda

// The table of a CopyJob, as the host builds it.
#pragma once

#include <algorithm>
#include <climits>
#include <vector>

#include "common/error.h"
#include "cuda/copy_chunks.cuh"

namespace fd::cuda {

struct CopyTable {
  explicit CopyTable(const FdCopyParams& params) {
    std::vector<CopySpan> spans;
    std::vector<int2> pairs;
    for (int g = 0; g < params.num_groups; ++g) {
      const FdCopyGroup& group = params.groups[g];
      for (int t = 0; t < group.num_tensors; ++t) {
        const FdCopyTensor& tensor = group.tensors[t];
        const uint32_t first = num_chunks();
        const int64_t end = first + int64_t(group.num_ids) * chunks_in(tensor.block_bytes);
        require(end <= INT_MAX, "too many blocks for one copy");
        chunks_before.push_back(end);
        if (end > first) spans.push_back({tensor, first, uint32_t(end), uint32_t(pairs.size())});
      }
      pairs.resize(pairs.size() + group.num_ids);
      std::transform(group.src_ids, group.src_ids + group.num_ids, group.dst_ids,
                     pairs.end() - group.num_ids, [](int src, int dst) { return int2{src, dst}; });
    }
    num_spans = spans.size();
    append(spans);
    append(pairs);
  }

  uint32_t num_chunks() const { return chunks_before.back(); }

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
  std::vector<uint32_t> chunks_before{0};  // each tensor of each group, then the end
};

}  // namespace fd::cuda

// The tokens that the rows of a batch compute, one row after another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "common/error.h"
#include "python/arrays.h"

namespace fd::python {

class Step {
 public:
  using Span = std::pair<int64_t, int64_t>;  // its first position, and the one after its last

  // The first rows compute one token each, at these positions, and the others a span each.
  Step(const Array<int64_t>& positions, const std::vector<Span>& spans, int64_t block_size)
      : block_size_(block_size) {
    require(block_size > 0, "block_size must be positive, got ", block_size);
    const auto position = positions.unchecked<1>();
    spans_.reserve(position.size() + spans.size());
    for (int64_t row = 0; row < position.size(); ++row) add(position(row), position(row) + 1);
    for (const auto& [start, end] : spans) add(start, end);
  }

  int64_t start_of(int64_t row) const { return spans_.at(row).first; }

  // How many entries the widest block table needs, and those of these rows.
  int64_t width() const { return (longest_ - 1) / block_size_ + 1; }

  Numbers widths_of(const Numbers& rows) const {
    return each(rows, [&](int64_t row) { return (spans_.at(row).second - 1) / block_size_ + 1; });
  }

  // The positions, seq_lens and cu_seqlens_q of a `Batch`.
  std::tuple<Array<int32_t>, Array<int32_t>, Array<int32_t>> indices() const {
    Array<int32_t> positions(num_tokens_), lengths(spans_.size()), offsets(spans_.size() + 1);
    int32_t *position = positions.mutable_data(), *length = lengths.mutable_data();
    int32_t* offset = offsets.mutable_data();
    int32_t count = *offset++ = 0;
    for (const auto& [start, end] : spans_) {
      for (int64_t at = start; at < end; ++at) position[count++] = at;
      *length++ = end;
      *offset++ = count;
    }
    return {positions, lengths, offsets};
  }

  // None if the tables lack a block. `lasts` has each row's last entry, and spares a cache miss.
  std::optional<Array<int64_t>> slots(const Array<int32_t>& entries,
                                      const Array<int64_t>& lasts) const {
    const auto entry = entries.unchecked<2>();
    const auto last = lasts.unchecked<1>();
    const int64_t height = spans_.size();
    require(height <= std::min(entry.shape(0), last.size()) && width() <= entry.shape(1),
            "the tables are too small");
    Array<int64_t> slots(num_tokens_);
    int64_t* slot = slots.mutable_data();
    for (int64_t row = 0; row < height; ++row) {
      for (auto [at, end] = spans_[row]; at < end; ++at) {
        const int64_t column = at / block_size_, offset = at % block_size_;
        const int64_t block = end - at <= block_size_ - offset ? last(row) : entry(row, column);
        if (block < 0) return std::nullopt;
        *slot++ = block * block_size_ + offset;
      }
    }
    return slots;
  }

 private:
  void add(int64_t start, int64_t end) {
    require(0 <= start && start < end && end <= INT32_MAX && end - start <= INT32_MAX - num_tokens_,
            "a batch cannot compute the tokens from ", start, " to ", end);
    spans_.emplace_back(start, end);
    num_tokens_ += end - start;
    longest_ = std::max(longest_, end);
  }

  int64_t block_size_, num_tokens_ = 0, longest_ = 1;
  std::vector<Span> spans_;
};

}  // namespace fd::python

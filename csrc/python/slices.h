// Short stretches of many Python sequences, such as a few blocks of each request's table.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace fd::python {

// Each stretch is a cache miss. Its items are converted only at the end, so that those overlap.
class Slices {
 public:
  void add(const pybind11::sequence& sequence, int32_t start, int32_t stop) {
    for (int32_t at = start; at < stop; ++at) items_.push_back(sequence[at]);
  }

  template <typename Item>
  std::vector<Item> joined() const {
    std::vector<Item> items;
    items.reserve(items_.size());
    for (const pybind11::object& item : items_) items.push_back(item.cast<Item>());
    return items;
  }

 private:
  std::vector<pybind11::object> items_;
};

}  // namespace fd::python

// Numbers to and from Python: NumPy arrays for many, and lists for a few.
#pragma once

#include <pybind11/numpy.h>

#include <cstdint>
#include <vector>

namespace fd::python {

template <typename Item>
using Array = pybind11::array_t<Item, pybind11::array::c_style>;

using Numbers = std::vector<int64_t>;

// What `function` gives for each item.
template <typename Item, typename Function>
auto each(const std::vector<Item>& items, Function function) {
  std::vector<decltype(function(items[0]))> results;
  results.reserve(items.size());
  for (const Item& item : items) results.push_back(function(item));
  return results;
}

}  // namespace fd::python

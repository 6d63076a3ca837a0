// What changes when sequences await one range of their keys instead of another.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "python/arrays.h"
#include "python/key_index.h"

namespace fd::python {

using Range = std::pair<int64_t, int64_t>;  // where it starts and stops

// Each key is a cache miss, and is read only at the end, so that those overlap.
class TailMoves {
 public:
  void add(const pybind11::list& keys, Range old_tail, Range new_tail) {
    const auto [old_start, old_stop] = old_tail;
    const auto [start, stop] = new_tail;
    const bool slides = old_start <= start && start < old_stop && old_stop <= stop;
    for (int64_t at = old_start; at < (slides ? start : old_stop); ++at)
      leaving_.push_back(keys[at]);
    for (int64_t at = slides ? old_stop : start; at < stop; ++at) entering_.push_back(keys[at]);
  }

  Keys leaving() const { return read(leaving_); }
  Keys entering() const { return read(entering_); }

 private:
  static Keys read(const std::vector<pybind11::object>& keys) {
    return each(keys, [](const pybind11::object& key) { return key.cast<Key>(); });
  }

  std::vector<pybind11::object> leaving_, entering_;
};

}  // namespace fd::python

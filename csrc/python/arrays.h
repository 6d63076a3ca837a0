// Numbers to and from Python: NumPy arrays for many, and lists for a few.
#pragma once

#include <pybind11/numpy.h>

#include <cstdint>
#include <vector>

namespace fd::python {

template <typename Item>
using Array = pybind11::array_t<Item, pybind11::array::c_style>;

using Numbers = std::vector<int64_t>;

}  // namespace fd::python

// The parts of the module fd_ops._native, one source file each.
#pragma once

#include <pybind11/pybind11.h>

namespace fd::python {

void bind_block_queue(pybind11::module_& module);
void bind_key_index(pybind11::module_& module);
void bind_ledger(pybind11::module_& module);
void bind_memory(pybind11::module_& module);
void bind_ops(pybind11::module_& module);
void bind_pace(pybind11::module_& module);
void bind_shelf(pybind11::module_& module);
void bind_swap(pybind11::module_& module);

}  // namespace fd::python

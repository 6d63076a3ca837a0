// What a decode step changes for each of its sequences. Every call holds the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python/bindings.h"
#include "python/hasher.h"
#include "python/lanes.h"
#include "python/seats.h"
#include "python/step.h"

namespace fd::python {

namespace py = pybind11;

void bind_pace(py::module_& module) {
  const py::arg in_place = py::arg().noconvert();  // or a copy would be written to
  py::class_<Hasher>(module, "Hasher")
      .def(py::init<py::function, int64_t, py::bytearray, py::dict, py::bytes, py::list>())
      .def("hash_next", &Hasher::hash_next);
  py::class_<Seats>(module, "Seats")
      .def(py::init<int64_t>())
      .def("length_of", &Seats::length_of)
      .def("lengths_of", &Seats::lengths_of)
      .def("tenants_of", &Seats::tenants_of)
      .def("join", &Seats::join)
      .def("stop_publishing", &Seats::stop_publishing)
      .def("write_back", &Seats::write_back)
      .def("leave", &Seats::leave)
      .def("step", &Seats::step)
      .def("keys_of", &Seats::keys_of)
      .def("keep_until", &Seats::keep_until)
      .def("go_on_in_copies", &Seats::go_on_in_copies)
      .def("lack_room", &Seats::lack_room)
      .def("grow", &Seats::grow);
  py::class_<TableBlocks>(module, "TableBlocks")
      .def(py::init<const Seats&>(), py::keep_alive<1, 2>())
      .def("join", &TableBlocks::join)
      .def("leave", &TableBlocks::leave)
      .def("since", &TableBlocks::since)
      .def("written", &TableBlocks::written)
      .def("starts_of", &TableBlocks::starts_of)
      .def("start_at", &TableBlocks::start_at)
      .def("lacking", &TableBlocks::lacking)
      .def("grow", &TableBlocks::grow)
      .def("show", &TableBlocks::show, py::arg(), in_place, in_place);
  py::class_<StateBlocks>(module, "StateBlocks")
      .def(py::init<>())
      .def("join", &StateBlocks::join)
      .def("live_and_source", &StateBlocks::live_and_source)
      .def("written", &StateBlocks::written)
      .def("drop_sources", &StateBlocks::drop_sources)
      .def("keep", &StateBlocks::keep)
      .def("lacking", &StateBlocks::lacking)
      .def("grow", &StateBlocks::grow)
      .def("show", &StateBlocks::show, py::arg(), in_place);
  py::class_<Tails>(module, "Tails")
      .def(py::init<Seats&>(), py::keep_alive<1, 2>())
      .def("join", &Tails::join)
      .def("of", &Tails::of)
      .def("move", &Tails::move);
  py::class_<Step>(module, "Step")
      .def(py::init<const Array<int64_t>&, const std::vector<Step::Span>&, int64_t>())
      .def_property_readonly("width", &Step::width)
      .def("start_of", &Step::start_of)
      .def("widths_of", &Step::widths_of)
      .def("indices", &Step::indices)
      .def("slots", &Step::slots);
}

}  // namespace fd::python

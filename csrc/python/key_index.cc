// The index of keys, as Python sees it. Every call holds the GIL.
#include "python/key_index.h"

#include <pybind11/stl.h>

#include "python/bindings.h"

namespace fd::python {
namespace {

namespace py = pybind11;

// It reads no key after the first that is not there.
size_t count_leading(const KeyIndex& index, const py::iterable& keys) {
  size_t count = 0;
  for (const py::handle key : keys) {
    if (!index.find(key.cast<Key>())) break;
    ++count;
  }
  return count;
}

py::dict as_dict(const KeyIndex& index) {
  py::dict blocks;
  for (int32_t id = 0; id < index.capacity(); ++id) {
    if (index.has(id)) blocks[py::cast(index.key_of(id))] = id;
  }
  return blocks;
}

}  // namespace

void bind_key_index(py::module_& module) {
  py::class_<KeyIndex>(module, "KeyIndex")
      .def("__len__", &KeyIndex::size)
      .def("__contains__",
           [](const KeyIndex& self, const Key& key) { return self.find(key).has_value(); })
      .def("find_each", &KeyIndex::find_each)
      .def("keys_of", &KeyIndex::keys_of)
      .def("count_leading", count_leading)
      .def("as_dict", as_dict);
}

}  // namespace fd::python

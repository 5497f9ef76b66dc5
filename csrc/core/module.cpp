// The Python module. The build prepends every op's bindings.cpp to this file, because each pybind11
// translation unit is slow to compile, and links the one object into every back end.
#include "core/bindings.h"
#include "core/targets.h"

PYBIND11_MODULE(kernels, module) {
  using namespace pycsx;
  py::module_ float32 = module.def_submodule("float32"), float64 = module.def_submodule("float64");
  for (const OpRegistration* op : OpRegistration::get_all()) {
    if (op->bind_float32) op->bind_float32(float32);
    if (op->bind_float64) op->bind_float64(float64);
    if (op->bind_untyped) op->bind_untyped(module);
  }
  module.attr("KERNEL_NAMES") = py::frozenset(get_kernel_names());
  module.def("list_targets", &list_targets);
  // NumPy's own accessors for an array's address take a microsecond.
  module.def("get_buffer_address", [](py::handle array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE)) throw py::error_already_set();
    const auto address = reinterpret_cast<uintptr_t>(view.buf);
    PyBuffer_Release(&view);
    return address;
  });
}

// Exposes kernels to Python. A kernel `Result name(const Params&, const LaunchContext&)` becomes
//
//   name((thread_count, device, stream), field=value, ...)
//
// with one required keyword per field of Params. Pointer fields take integer addresses; pycsx.ops
// validates the shapes, dtypes and devices first. The kernel runs without the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "core/base.h"

// Declares that the keyword `name` sets the struct member of the same name.
#define PYCSX_FIELD(name) \
  {#name, [](auto& params, py::handle value) { read_value(value, params.name); }}

namespace pycsx {

namespace py = pybind11;

// Converts a keyword's value. An op's bindings.cpp may add overloads for its own types.
template <typename T>
void read_value(py::handle value, T& field) {
  if constexpr (std::is_pointer_v<T>) {
    field = reinterpret_cast<T>(value.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    field = T(value.cast<int>());
  } else {
    field = value.cast<T>();
  }
}

template <typename Params>
struct Field {
  const char* name;
  void (*read)(Params&, py::handle);
};

// Runs Python's signal handlers, and returns whether one raised.
inline bool check_signals() {
  const py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

// Returns the new reference from `body`, or sets the Python error for its exception.
template <typename F>
PyObject* call_with_python_errors(F&& body) {
  try {
    return body().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    py::set_error(PyExc_IndexError, error.what());
  } catch (const std::logic_error& error) {
    py::set_error(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    py::set_error(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// A METH_FASTCALL function: pybind11's own keyword matching takes longer than a small kernel.
template <typename Result, typename Params>
class KernelBinding {
 public:
  using Kernel = Result (*)(const Params&, const LaunchContext&);

  KernelBinding(const char* name, Kernel kernel, std::vector<Field<Params>> fields)
      : method_{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_from_python)),
                METH_FASTCALL | METH_KEYWORDS, nullptr},
        kernel_(kernel),
        fields_(std::move(fields)) {
    for (const auto& field : fields_) keywords_.push_back(PyUnicode_InternFromString(field.name));
  }

  py::object make_function() {
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method_, py::capsule(this).ptr()));
  }

 private:
  static PyObject* call_from_python(PyObject* capsule, PyObject* const* arguments,
                                    Py_ssize_t positional_count, PyObject* keywords) {
    const auto* self = static_cast<const KernelBinding*>(PyCapsule_GetPointer(capsule, nullptr));
    return call_with_python_errors(
        [&] { return self->call(arguments, positional_count, keywords); });
  }

  py::object call(PyObject* const* arguments, Py_ssize_t positional_count,
                  PyObject* keywords) const {
    // Python rejects repeated keywords, so equal counts mean that every field gets a value.
    if (positional_count != 1 || !keywords ||
        size_t(PyTuple_GET_SIZE(keywords)) != fields_.size()) {
      throw make_signature_error(keywords);
    }
    const auto [thread_count, device, stream] =
        py::handle(arguments[0]).cast<std::tuple<int, int, uintptr_t>>();
    const LaunchContext context{thread_count, device, stream, check_signals};
    Params params{};
    for (size_t i = 0; i < fields_.size(); ++i) {
      const Field<Params>& field = find_field(keywords, i);
      try {
        field.read(params, arguments[1 + i]);
      } catch (const py::cast_error&) {
        throw py::type_error(
            py::str("{}() cannot convert {}={!r}")
                .format(method_.ml_name, field.name, py::handle(arguments[1 + i])));
      }
    }
    const auto run_kernel = [&] {
      const py::gil_scoped_release released;
      return kernel_(params, context);
    };
    py::object result = py::none();
    if constexpr (std::is_void_v<Result>) {
      run_kernel();
    } else {
      result = py::cast(run_kernel());
    }
    if (PyErr_Occurred()) throw py::error_already_set();  // from check_signals
    return result;
  }

  // Keywords in source code are interned, so comparing pointers almost always finds the field.
  const Field<Params>& find_field(PyObject* keywords, size_t position) const {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, position);
    auto match = std::find(keywords_.begin(), keywords_.end(), keyword);
    if (match == keywords_.end()) {
      match = std::find_if(keywords_.begin(), keywords_.end(),
                           [&](PyObject* name) { return PyUnicode_Compare(name, keyword) == 0; });
    }
    if (match == keywords_.end()) throw make_signature_error(keywords);
    return fields_[match - keywords_.begin()];
  }

  py::type_error make_signature_error(PyObject* keywords) const {
    py::list expected;
    for (PyObject* name : keywords_) expected.append(py::handle(name));
    return py::type_error(
        py::str("{}() takes a launch context and the keywords {}, got keywords {}")
            .format(method_.ml_name, expected,
                    keywords ? py::list(py::handle(keywords).cast<py::tuple>()) : py::list()));
  }

  PyMethodDef method_;
  Kernel kernel_;
  std::vector<Field<Params>> fields_;
  std::vector<PyObject*> keywords_;
};

inline py::set& get_kernel_names() {
  static auto* names = new py::set();  // never destroyed: it must outlive the interpreter
  return *names;
}

// Adds `kernel` to `module`, unless this back end does not define it.
template <typename Result, typename Params>
void bind_kernel(py::module_& module, const char* name,
                 Result (*kernel)(const Params&, const LaunchContext&),
                 std::vector<Field<Params>> fields) {
  if (!kernel) return;
  auto* binding = new KernelBinding<Result, Params>(name, kernel, std::move(fields));
  module.attr(name) = binding->make_function();  // `binding` lives as long as the process
  get_kernel_names().add(name);
}

// A global of this type registers an op's bindings. `bind_untyped` fills the module itself, and the
// other two its float32 and float64 submodules. Each may be null.
struct OpRegistration {
  using Bind = void (*)(py::module_&);
  Bind bind_float32, bind_float64, bind_untyped;

  OpRegistration(Bind bind_float32, Bind bind_float64, Bind bind_untyped = nullptr)
      : bind_float32(bind_float32), bind_float64(bind_float64), bind_untyped(bind_untyped) {
    get_all().push_back(this);
  }

  static std::vector<const OpRegistration*>& get_all() {
    static std::vector<const OpRegistration*> registrations;
    return registrations;
  }
};

}  // namespace pycsx

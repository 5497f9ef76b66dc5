// Lets a binding read torch tensors itself, for ops whose small calls would otherwise spend most of
// their time in Python. It uses DLPack's C exchange API (version 1.3), and no torch header.
#pragma once

#include <optional>

#include "core/bindings.h"

namespace pycsx {

// These two have the layouts of DLTensor and DLPackExchangeAPI.
struct TensorView {
  static constexpr int32_t kCpu = 1;
  static constexpr uint8_t kFloat = 2, kComplex = 5;

  char* data;
  int32_t device_type, device_index, axis_count;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  int64_t count_elements() const {
    int64_t count = 1;
    for (int axis = 0; axis < axis_count; ++axis) count *= shape[axis];
    return count;
  }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data + byte_offset);
  }
};

struct ExchangeApi {
  uint32_t major_version, minor_version;
  const ExchangeApi* previous;
  void *allocate, *export_owned, *import_owned;
  int (*view)(void* object, TensorView* out);
};

class Torch {
 public:
  static const Torch& get() {
    static const Torch* instance;  // the GIL guards it, and it outlives the interpreter
    return *(instance ? instance : instance = new Torch());
  }

  // Returns whether no dispatch mode, transform, tracer or forward-mode level has to see a call.
  bool is_eager() const {
    for (const py::object& query : state_queries_) {
      if (is_true(PyObject_CallNoArgs(query.ptr()))) return false;
    }
    return PyLong_AsLong(check(PyObject_GetAttr(forward_ad_.ptr(), current_level_.ptr())).ptr()) <
           0;
  }

  // Returns a view if `object` is a contiguous, non-empty CPU tensor that needs no gradient.
  std::optional<TensorView> read(PyObject* object) const {
    TensorView view;
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != tensor_type_.ptr() ||
        is_true(PyObject_GetAttr(object, requires_grad_.ptr()))) {
      return {};
    }
    if (api_->view(object, &view)) return PyErr_Clear(), std::nullopt;  // it has no plain storage
    if (view.device_type != TensorView::kCpu || !view.data) return {};
    int64_t count = 1;
    for (int axis = view.axis_count - 1; axis >= 0; count *= view.shape[axis--]) {
      if (view.shape[axis] != 1 && view.strides[axis] != count) return {};
    }
    if (count == 0 || is_true(PyObject_CallOneArg(is_neg_.ptr(), object))) return {};
    const bool is_complex = view.type_code == TensorView::kComplex;
    if (is_complex && is_true(PyObject_CallOneArg(is_conj_.ptr(), object))) return {};
    return view;
  }

  py::object allocate_like(PyObject* tensor) const {
    return check(PyObject_CallOneArg(empty_like_.ptr(), tensor));
  }

  py::object allocate(PyObject* like, const std::vector<int64_t>& shape) const {
    const py::tuple arguments(1 + shape.size());
    PyTuple_SET_ITEM(arguments.ptr(), 0, Py_NewRef(like));
    for (size_t axis = 0; axis < shape.size(); ++axis)
      PyTuple_SET_ITEM(arguments.ptr(), 1 + axis, PyLong_FromLongLong(shape[axis]));
    return check(PyObject_Call(new_empty_.ptr(), arguments.ptr(), nullptr));
  }

  // For a tensor that `allocate` has returned.
  template <typename T>
  T* get_data(const py::object& tensor) const {
    TensorView view;
    if (api_->view(tensor.ptr(), &view)) throw py::error_already_set();
    return view.as<T>();
  }

  // Runs a streaming kernel. A small one keeps the GIL and takes one thread.
  template <typename Params>
  void launch(void (*kernel)(const Params&, const LaunchContext&), const Params& params,
              int64_t element_count) const {
    if (element_count <= 4096) return kernel(params, {1, 0, 0, check_signals});
    const LaunchContext context{get_thread_count_().cast<int>(), 0, 0, check_signals};
    const py::gil_scoped_release released;
    kernel(params, context);
  }

 private:
  Torch()
      : api_(static_cast<const ExchangeApi*>(
            py::capsule(tensor_type_.attr("__dlpack_c_exchange_api__")).get_pointer())) {
    while (api_ && api_->major_version != 1) api_ = api_->previous;
    if (!api_) throw std::runtime_error("torch must provide version 1 of DLPack's exchange API");
  }

  static py::object check(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static bool is_true(PyObject* result) { return PyObject_IsTrue(check(result).ptr()); }

  const py::object torch_ = py::module_::import("torch"), core_ = torch_.attr("_C");
  const py::object tensor_type_ = torch_.attr("Tensor"), empty_like_ = torch_.attr("empty_like");
  const py::object is_neg_ = tensor_type_.attr("is_neg"), is_conj_ = tensor_type_.attr("is_conj");
  const py::object new_empty_ = tensor_type_.attr("new_empty");
  const py::object state_queries_[3] = {core_.attr("_len_torch_dispatch_stack"),
                                        core_.attr("_are_functorch_transforms_active"),
                                        core_.attr("_is_tracing")};
  const py::object forward_ad_ = py::module_::import("torch.autograd.forward_ad");
  const py::object get_thread_count_ =
      py::module_::import("pycsx._core.native").attr("get_thread_count");
  const py::object requires_grad_ = check(PyUnicode_InternFromString("requires_grad"));
  const py::object current_level_ = check(PyUnicode_InternFromString("_current_level"));
  const ExchangeApi* api_;
};

// Adds `name(x, argument)`, which returns kRun(torch, x, view of x, argument), or None if x cannot
// be read in place. kRun also returns None for a call that Python has to convert or reject.
template <py::object (*kRun)(const Torch&, PyObject*, const TensorView&, PyObject*)>
void bind_eager_call(py::module_& module, const char* name) {
  const auto call = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    return call_with_python_errors([&]() -> py::object {
      if (count != 2) throw py::type_error("expected the two arguments x and argument");
      const Torch& torch = Torch::get();
      const auto view = torch.is_eager() ? torch.read(arguments[0]) : std::nullopt;
      return view ? kRun(torch, arguments[0], *view, arguments[1]) : py::none();
    });
  };
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                            METH_FASTCALL, nullptr};
  module.attr(name) = py::reinterpret_steal<py::object>(PyCFunction_New(&method, nullptr));
}

}  // namespace pycsx

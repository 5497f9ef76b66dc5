#include "core/tensors.h"
#include "soft_threshold/params.h"

namespace pycsx {

template <typename T>
void bind_soft_threshold(py::module_& module) {
  bind_kernel(module, "soft_threshold", soft_threshold<T>,
              {PYCSX_FIELD(x), PYCSX_FIELD(threshold), PYCSX_FIELD(grad), PYCSX_FIELD(out),
               PYCSX_FIELD(grad_threshold), PYCSX_FIELD(count), PYCSX_FIELD(threshold_count),
               PYCSX_FIELD(repeat), PYCSX_FIELD(is_complex)});
}

// Sets the counts of `params`, and returns whether the thresholds vary along adjacent axes of x.
template <typename T>
bool match_thresholds(const TensorView& x, const TensorView& thresholds,
                      SoftThresholdParams<T>& params) {
  const int skipped = x.axis_count - thresholds.axis_count;
  if (skipped < 0) return false;
  params.repeat = 1;
  for (int64_t axis = x.axis_count - 1, inner_count = 1; axis >= skipped;
       inner_count *= x.shape[axis--]) {
    const int64_t size = thresholds.shape[axis - skipped];
    if (size == 1) continue;
    if (params.threshold_count == 1) params.repeat = inner_count;
    if (size != x.shape[axis] || params.repeat * params.threshold_count != inner_count)
      return false;
    params.threshold_count *= size;
  }
  if (params.threshold_count == 1) params.repeat = params.count;
  return true;
}

template <typename T>
py::object run_typed_soft_threshold(const Torch& torch, PyObject* x, const TensorView& view,
                                    PyObject* t) {
  const int64_t count = view.count_elements();
  T scalar;
  SoftThresholdParams<T> params{view.as<T>(),
                                &scalar,
                                nullptr,
                                nullptr,
                                nullptr,
                                count,
                                1,
                                count,
                                view.type_code == view.kComplex};
  if (PyFloat_Check(t)) {
    const double value = PyFloat_AS_DOUBLE(t);
    if (!(value >= 0)) return py::none();
    scalar = value;
  } else {
    const auto thresholds = torch.read(t);
    if (!thresholds || thresholds->type_code != view.kFloat || thresholds->bits != 8 * sizeof(T) ||
        !match_thresholds(view, *thresholds, params)) {
      return py::none();
    }
    params.threshold = thresholds->as<T>();
  }
  py::object out = torch.allocate_like(x);
  params.out = torch.get_data<T>(out);
  torch.launch(soft_threshold<T>, params, count);
  return out;
}

inline py::object run_soft_threshold(const Torch& torch, PyObject* x, const TensorView& view,
                                     PyObject* t) {
  const int bits = view.type_code == view.kFloat     ? view.bits
                   : view.type_code == view.kComplex ? view.bits / 2
                                                     : 0;
  if (bits == 32) return run_typed_soft_threshold<float>(torch, x, view, t);
  return bits == 64 ? run_typed_soft_threshold<double>(torch, x, view, t) : py::none();
}

void bind_eager_soft_threshold(py::module_& module) {
  bind_eager_call<run_soft_threshold>(module, "try_soft_threshold");
}

const OpRegistration kSoftThresholdOp(bind_soft_threshold<float>, bind_soft_threshold<double>,
                                      bind_eager_soft_threshold);

}  // namespace pycsx

#include "core/tensors.h"
#include "rearrange/params.h"

namespace pycsx {

// Runs `rearrange(x, r)` or, with kInverse, `subpixel(x, r)`, on signals.
template <bool kInverse>
py::object run_rearrange(const Torch& torch, PyObject* x, const TensorView& view, PyObject* r) {
  if (view.axis_count < 1 + kInverse || view.bits < 8 || view.lanes != 1 ||
      !(kInverse ? r == Py_None : PyLong_CheckExact(r))) {
    return py::none();
  }
  std::vector<int64_t> shape(view.shape, view.shape + view.axis_count);
  int64_t rows, columns = shape.back();
  shape.pop_back();
  if (kInverse) {
    rows = shape.back(), shape.back() *= columns;
  } else {
    int overflow;
    const int64_t length = std::exchange(columns, PyLong_AsLongLongAndOverflow(r, &overflow));
    if (columns < 1 || length % columns) return py::none();
    rows = length / columns, shape.insert(shape.end(), {columns, rows});
  }
  py::object out = torch.allocate(x, shape);
  const int64_t count = view.count_elements();
  torch.launch(rearrange,
               {view.as<void>(), torch.get_data<void>(out), count / (rows * columns), rows, columns,
                view.bits / 8},
               count);
  return out;
}

void bind_rearrange(py::module_& module) {
  bind_eager_call<run_rearrange<false>>(module, "try_rearrange");
  bind_eager_call<run_rearrange<true>>(module, "try_subpixel");
  bind_kernel(module, "rearrange", rearrange,
              {PYCSX_FIELD(x), PYCSX_FIELD(out), PYCSX_FIELD(batch), PYCSX_FIELD(rows),
               PYCSX_FIELD(columns), PYCSX_FIELD(element_bytes)});
  bind_kernel(module, "rearrange_images", rearrange_images,
              {PYCSX_FIELD(images), PYCSX_FIELD(channels), PYCSX_FIELD(batch), PYCSX_FIELD(height),
               PYCSX_FIELD(width), PYCSX_FIELD(row_factor), PYCSX_FIELD(column_factor),
               PYCSX_FIELD(element_bytes), PYCSX_FIELD(is_inverse)});
}

const OpRegistration kRearrangeOp(nullptr, nullptr, bind_rearrange);

}  // namespace pycsx

#include "core/bindings.h"

#include "convolve/params.h"

namespace pycsx {

inline void read_value(py::handle value, ConvolveAxis& axis) {
  const auto v = value.cast<std::array<int64_t, 6>>();
  axis = {v[0], v[1], v[2], v[3], v[4], v[5]};
}

inline void read_value(py::handle value, const ConvolvePlan*& plan) {
  plan = &value.cast<const ConvolvePlan&>();
}

void bind_convolve(py::module_& module) {
  using Plan = ConvolvePlan;
  py::class_<Plan>(module, "ConvolvePlan", py::module_local())
      .def_readonly("cycles", &Plan::cycles)
      .def_readonly("direct_cycles", &Plan::direct_cycles)
      .def_readonly("is_fft", &Plan::is_fft);
  bind_kernel(module, "plan_convolve", plan_convolve,
              {PYCSX_FIELD(batch), PYCSX_FIELD(in_channels), PYCSX_FIELD(out_channels),
               PYCSX_FIELD(rows), PYCSX_FIELD(columns), PYCSX_FIELD(backward),
               PYCSX_FIELD(needs_grad_x), PYCSX_FIELD(needs_grad_parameters)});
  bind_kernel(module, "convolve", convolve,
              {PYCSX_FIELD(plan), PYCSX_FIELD(source), PYCSX_FIELD(parameters), PYCSX_FIELD(slopes),
               PYCSX_FIELD(target), PYCSX_FIELD(x), PYCSX_FIELD(out), PYCSX_FIELD(grad_weight),
               PYCSX_FIELD(grad_bias)});
}

const OpRegistration kConvolveOp(nullptr, nullptr, bind_convolve);

}  // namespace pycsx

#include "core/bindings.h"

#include "conv_chain/params.h"

namespace pycsx {

inline void read_value(py::handle value, std::vector<ChainLayer>& layers) {
  for (const auto& v : value.cast<std::vector<std::array<int64_t, 6>>>())
    layers.push_back({v[0], v[1], {v[2], v[3]}, {v[4], v[5]}});
}

inline void read_value(py::handle value, const ChainPlan*& plan) {
  plan = &value.cast<const ChainPlan&>();
}

void bind_conv_chain(py::module_& module) {
  py::class_<ChainPlan>(module, "ChainPlan", py::module_local())
      .def_readonly("cycles", &ChainPlan::cycles)
      .def_property_readonly("region_size", [](const ChainPlan& plan) {
        return std::pair(plan.region_height, plan.region_width);
      });
  bind_kernel(
      module, "plan_conv_chain", plan_conv_chain,
      {PYCSX_FIELD(batch), PYCSX_FIELD(height), PYCSX_FIELD(width), PYCSX_FIELD(layers),
       PYCSX_FIELD(backward), PYCSX_FIELD(needs_grad_x), PYCSX_FIELD(needs_grad_parameters)});
  bind_kernel(module, "conv_chain", conv_chain,
              {PYCSX_FIELD(plan), PYCSX_FIELD(source), PYCSX_FIELD(parameters), PYCSX_FIELD(slopes),
               PYCSX_FIELD(target), PYCSX_FIELD(x), PYCSX_FIELD(out), PYCSX_FIELD(grad_weight),
               PYCSX_FIELD(grad_bias)});
}

const OpRegistration kConvChainOp(nullptr, nullptr, bind_conv_chain);

}  // namespace pycsx

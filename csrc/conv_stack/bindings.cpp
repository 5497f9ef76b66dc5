#include "core/bindings.h"

#include "conv_stack/params.h"

namespace pycsx {

// The index of a packed parameter array, or -1 for an absent bias, and an element offset in it.
using ParameterLocation = std::pair<int, int64_t>;

struct PlanParams {
  // Per layer: in_channels, out_channels, taps, slope, and the locations of its weight and bias.
  std::vector<std::tuple<int64_t, int64_t, int64_t, double, ParameterLocation, ParameterLocation>>
      layers;
  int64_t fold, unfold;
  Method method;
  int64_t batch, length;
  bool backward;
};

template <typename T>
struct BoundPlan : ConvStackPlan<T> {
  ParameterLocation weight_locations[kMaxLayers], bias_locations[kMaxLayers];
};

template <typename T>
struct BoundPlanParams {
  const BoundPlan<T>* plan;
  const T* x;
  std::vector<uintptr_t> parameters;  // the packed arrays, then the input and output normalizations
  T* out;                             // with grad_out: the gradient of x, or null
  const T* grad_out;                  // null for the forward pass
  std::vector<uintptr_t> grad_parameters;  // one per packed array, or empty
  T* workspace;
};

template <typename T>
void read_value(py::handle value, const BoundPlan<T>*& plan) {
  plan = &value.cast<const BoundPlan<T>&>();
}

template <typename T>
BoundPlan<T> make_bound_plan(const PlanParams& params, const LaunchContext& context) {
  BoundPlan<T> plan{};
  Stack stack{};
  stack.batch = params.batch, stack.length = params.length;
  stack.fold = params.fold, stack.unfold = params.unfold;
  for (const auto& [in_channels, out_channels, taps, slope, weight, bias] : params.layers) {
    plan.weight_locations[stack.depth] = weight, plan.bias_locations[stack.depth] = bias;
    stack.layers[stack.depth++] = make_layer(in_channels, out_channels, taps, slope, params.length);
  }
  static_cast<ConvStackPlan<T>&>(plan) =
      plan_conv_stack<T>(stack, params.method, params.backward, context);
  return plan;
}

template <typename T>
void run_bound_plan(const BoundPlanParams<T>& call, const LaunchContext& context) {
  const auto locate = [](const std::vector<uintptr_t>& arrays, ParameterLocation location) {
    const auto [array, offset] = location;
    return array < 0 || arrays.empty() ? nullptr : reinterpret_cast<T*>(arrays[array]) + offset;
  };
  const BoundPlan<T>& plan = *call.plan;
  ConvStackParams<T> params{};
  params.x = call.x, params.grad_out = call.grad_out, params.workspace = call.workspace;
  params.input_normalization = reinterpret_cast<Normalization<T>*>(call.parameters.end()[-2]);
  params.output_normalization = reinterpret_cast<Normalization<T>*>(call.parameters.end()[-1]);
  (call.grad_out ? params.grad_x : params.out) = call.out;
  for (int l = 0; l < plan.stack.depth; ++l) {
    params.weight[l] = locate(call.parameters, plan.weight_locations[l]);
    params.bias[l] = locate(call.parameters, plan.bias_locations[l]);
    params.grad_weight[l] = locate(call.grad_parameters, plan.weight_locations[l]);
    params.grad_bias[l] = locate(call.grad_parameters, plan.bias_locations[l]);
  }
  conv_stack(plan, params, context);
}

template <typename T>
void bind_conv_stack(py::module_& module) {
  using Plan = BoundPlan<T>;
  py::class_<Plan>(module, "ConvStackPlan", py::module_local())
      .def_property_readonly("workspace_size", [](const Plan& plan) { return plan.workspace_size; })
      .def_property_readonly("cycles", [](const Plan& plan) { return plan.cycles; })
      .def_property_readonly("has_channel_lanes",
                             [](const Plan& plan) { return plan.has_channel_lanes; })
      .def_property_readonly("tiles_overlap",
                             [](const Plan& plan) { return plan.stack.tiles_per_signal() > 1; })
      .def_property_readonly("signals_per_tile", [](const Plan& plan) { return plan.lanes; })
      .def_property_readonly("transform_sizes", [](const Plan& plan) {
        std::vector<int64_t> sizes;
        for (int l = 0; l < plan.stack.depth; ++l)
          sizes.push_back(plan.stack.layers[l].fft.samples());
        return sizes;
      });
  bind_kernel(module, "plan_conv_stack", make_bound_plan<T>,
              {PYCSX_FIELD(layers), PYCSX_FIELD(fold), PYCSX_FIELD(unfold), PYCSX_FIELD(method),
               PYCSX_FIELD(batch), PYCSX_FIELD(length), PYCSX_FIELD(backward)});
  bind_kernel(module, "conv_stack", run_bound_plan<T>,
              {PYCSX_FIELD(plan), PYCSX_FIELD(x), PYCSX_FIELD(parameters), PYCSX_FIELD(out),
               PYCSX_FIELD(grad_out), PYCSX_FIELD(grad_parameters), PYCSX_FIELD(workspace)});
}

void bind_conv_stack_limits(py::module_& module) { module.attr("MAX_LAYERS") = kMaxLayers; }

const OpRegistration kConvStackOp(bind_conv_stack<float>, bind_conv_stack<double>,
                                  bind_conv_stack_limits);

}  // namespace pycsx

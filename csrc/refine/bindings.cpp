#include "core/bindings.h"

#include "refine/params.h"

namespace pycsx {

template <typename T>
void bind_refine(py::module_& module) {
  bind_kernel(module, "refine", refine<T>,
              {PYCSX_FIELD(coarse), PYCSX_FIELD(detail), PYCSX_FIELD(window_indices),
               PYCSX_FIELD(first_weights), PYCSX_FIELD(middle_weights), PYCSX_FIELD(last_weights),
               PYCSX_FIELD(matrix), PYCSX_FIELD(backprojections), PYCSX_FIELD(out),
               PYCSX_FIELD(batch), PYCSX_FIELD(n), PYCSX_FIELD(m), PYCSX_FIELD(window_length),
               PYCSX_FIELD(window_count), PYCSX_FIELD(hidden_width), PYCSX_FIELD(stage_count)});
  const std::vector<Field<WindowNetworkParams<T>>> network_fields{PYCSX_FIELD(x),
                                                                  PYCSX_FIELD(detail),
                                                                  PYCSX_FIELD(window_indices),
                                                                  PYCSX_FIELD(first_weights),
                                                                  PYCSX_FIELD(middle_weights),
                                                                  PYCSX_FIELD(last_weights),
                                                                  PYCSX_FIELD(activations),
                                                                  PYCSX_FIELD(weight_grads),
                                                                  PYCSX_FIELD(out),
                                                                  PYCSX_FIELD(batch),
                                                                  PYCSX_FIELD(n),
                                                                  PYCSX_FIELD(window_length),
                                                                  PYCSX_FIELD(window_count),
                                                                  PYCSX_FIELD(hidden_width)};
  bind_kernel(module, "window_network", window_network<T>, network_fields);
  bind_kernel(module, "window_network_backward", window_network_backward<T>, network_fields);
  bind_kernel(module, "refine_stage", refine_stage<T>,
              {PYCSX_FIELD(coarse), PYCSX_FIELD(detail), PYCSX_FIELD(window_indices),
               PYCSX_FIELD(sources), PYCSX_FIELD(source_offsets), PYCSX_FIELD(first_weights),
               PYCSX_FIELD(middle_weights), PYCSX_FIELD(last_weights), PYCSX_FIELD(workspace),
               PYCSX_FIELD(out), PYCSX_FIELD(batch), PYCSX_FIELD(n), PYCSX_FIELD(window_length),
               PYCSX_FIELD(window_count), PYCSX_FIELD(hidden_width)});
}

inline void bind_refine_constants(py::module_& module) {
  module.attr("GRADIENT_TILE_SIGNALS") = kGradientTileSignals;
}

const OpRegistration kRefineOp(bind_refine<float>, bind_refine<double>, bind_refine_constants);

}  // namespace pycsx

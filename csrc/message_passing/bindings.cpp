#include "core/bindings.h"

#include "message_passing/params.h"

namespace pycsx {

// Returns the struct as a Python object, which the other two kernels take as their `scheme`.
template <typename T>
MessageScheme<T> make_message_scheme(const MessageScheme<T>& scheme, const LaunchContext&) {
  return scheme;
}

template <typename T>
void bind_message_passing(py::module_& module) {
  py::class_<MessageScheme<T>>(module, "MessageScheme", py::module_local());
  bind_kernel(module, "make_message_scheme", make_message_scheme<T>,
              {PYCSX_FIELD(rule), PYCSX_FIELD(is_complex), PYCSX_FIELD(m), PYCSX_FIELD(n),
               PYCSX_FIELD(out_of_range_dimensions), PYCSX_FIELD(row_energies),
               PYCSX_FIELD(component_count), PYCSX_FIELD(prior), PYCSX_FIELD(schedule),
               PYCSX_FIELD(schedule_length), PYCSX_FIELD(tol)});
  bind_kernel(module, "message_step", message_step<T>,
              {PYCSX_FIELD(scheme), PYCSX_FIELD(is_denoising), PYCSX_FIELD(batch),
               PYCSX_FIELD(iteration), PYCSX_FIELD(memory), PYCSX_FIELD(product)});
  bind_kernel(
      module, "message_passing", message_passing<T>,
      {PYCSX_FIELD(scheme), PYCSX_FIELD(batch), PYCSX_FIELD(columns), PYCSX_FIELD(backprojections),
       PYCSX_FIELD(couplings), PYCSX_FIELD(has_per_iteration_backprojections), PYCSX_FIELD(y),
       PYCSX_FIELD(out_of_range_energy), PYCSX_FIELD(max_iter), PYCSX_FIELD(x),
       PYCSX_FIELD(summaries)});
}

const OpRegistration kMessagePassingOp(bind_message_passing<float>, bind_message_passing<double>);

}  // namespace pycsx

#include "core/bindings.h"

#include "message_passing_grad/params.h"

namespace pycsx {

template <typename T>
void bind_message_passing_grad(py::module_& module) {
  bind_kernel(
      module, "message_step_backward", message_step_backward<T>,
      {PYCSX_FIELD(scheme), PYCSX_FIELD(is_denoising), PYCSX_FIELD(batch), PYCSX_FIELD(iteration),
       PYCSX_FIELD(before), PYCSX_FIELD(after), PYCSX_FIELD(product), PYCSX_FIELD(adjoint),
       PYCSX_FIELD(gradient), PYCSX_FIELD(schedule_gradient), PYCSX_FIELD(log_prior_gradient)});
}

const OpRegistration kMessagePassingGradOp(bind_message_passing_grad<float>,
                                           bind_message_passing_grad<double>);

}  // namespace pycsx

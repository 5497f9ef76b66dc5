#include "core/bindings.h"

#include "fused_lasso/params.h"

namespace pycsx {

template <typename T>
void bind_fused_lasso(py::module_& module) {
  bind_kernel(
      module, "variation_prox", variation_prox<T>,
      {PYCSX_FIELD(x), PYCSX_FIELD(weights), PYCSX_FIELD(out), PYCSX_FIELD(batch), PYCSX_FIELD(n)});
}

const OpRegistration kFusedLassoOp(bind_fused_lasso<float>, bind_fused_lasso<double>);

}  // namespace pycsx

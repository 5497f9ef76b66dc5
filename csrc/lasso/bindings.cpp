#include "core/bindings.h"

#include "lasso/params.h"

namespace pycsx {

template <typename T>
void bind_lasso(py::module_& module) {
  bind_kernel(module, "lasso", lasso<T>,
              {PYCSX_FIELD(batch),        PYCSX_FIELD(m),         PYCSX_FIELD(n),
               PYCSX_FIELD(columns),      PYCSX_FIELD(norms),     PYCSX_FIELD(gram),
               PYCSX_FIELD(correlations), PYCSX_FIELD(y),         PYCSX_FIELD(lam_rule),
               PYCSX_FIELD(path_length),  PYCSX_FIELD(lam),       PYCSX_FIELD(residual_norms),
               PYCSX_FIELD(rank),         PYCSX_FIELD(weights),   PYCSX_FIELD(has_batched_weights),
               PYCSX_FIELD(x0),           PYCSX_FIELD(positive),  PYCSX_FIELD(tol),
               PYCSX_FIELD(max_iter),     PYCSX_FIELD(x),         PYCSX_FIELD(gap),
               PYCSX_FIELD(iterations),   PYCSX_FIELD(workspace), PYCSX_FIELD(l2),
               PYCSX_FIELD(is_row_major), PYCSX_FIELD(means),     PYCSX_FIELD(objective)});
}

void bind_untyped_lasso(py::module_& module) {
  bind_kernel(module, "get_lasso_workspace_size", get_lasso_workspace_size,
              {PYCSX_FIELD(batch), PYCSX_FIELD(m), PYCSX_FIELD(n)});
  bind_kernel(module, "solve_on_supports", solve_on_supports,
              {PYCSX_FIELD(batch), PYCSX_FIELD(m), PYCSX_FIELD(n), PYCSX_FIELD(matrix),
               PYCSX_FIELD(gram), PYCSX_FIELD(x), PYCSX_FIELD(b), PYCSX_FIELD(out)});
}

const OpRegistration kLassoOp(bind_lasso<float>, bind_lasso<double>, bind_untyped_lasso);

}  // namespace pycsx

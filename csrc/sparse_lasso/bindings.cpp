#include "core/bindings.h"

#include "sparse_lasso/params.h"

namespace pycsx {

template <typename T>
void bind_sparse_lasso(py::module_& module) {
  bind_kernel(
      module, "sparse_lasso", sparse_lasso<T>,
      {PYCSX_FIELD(batch), PYCSX_FIELD(m), PYCSX_FIELD(n), PYCSX_FIELD(column_starts),
       PYCSX_FIELD(row_indices), PYCSX_FIELD(values), PYCSX_FIELD(intercept_direction),
       PYCSX_FIELD(y), PYCSX_FIELD(lam), PYCSX_FIELD(weights), PYCSX_FIELD(has_batched_weights),
       PYCSX_FIELD(x0), PYCSX_FIELD(positive), PYCSX_FIELD(tol), PYCSX_FIELD(max_iter),
       PYCSX_FIELD(x), PYCSX_FIELD(gap), PYCSX_FIELD(iterations)});
}

const OpRegistration kSparseLassoOp(bind_sparse_lasso<float>, bind_sparse_lasso<double>);

}  // namespace pycsx

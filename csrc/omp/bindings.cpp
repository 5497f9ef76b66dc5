#include "core/bindings.h"

#include "omp/params.h"

namespace pycsx {

template <typename T>
void bind_omp(py::module_& module) {
  bind_kernel(module, "omp", omp<T>,
              {PYCSX_FIELD(batch), PYCSX_FIELD(m), PYCSX_FIELD(n), PYCSX_FIELD(columns),
               PYCSX_FIELD(gram), PYCSX_FIELD(y), PYCSX_FIELD(correlations),
               PYCSX_FIELD(max_nonzero_count), PYCSX_FIELD(target_residual),
               PYCSX_FIELD(selects_count), PYCSX_FIELD(column_scales), PYCSX_FIELD(x),
               PYCSX_FIELD(residual_norm), PYCSX_FIELD(nonzero_count), PYCSX_FIELD(workspace)});
}

void bind_omp_workspace(py::module_& module) {
  bind_kernel(module, "get_omp_workspace_size", get_omp_workspace_size,
              {PYCSX_FIELD(batch), PYCSX_FIELD(m), PYCSX_FIELD(n), PYCSX_FIELD(max_nonzero_count)});
}

const OpRegistration kOmpOp(bind_omp<float>, bind_omp<double>, bind_omp_workspace);

}  // namespace pycsx

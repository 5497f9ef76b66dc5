#include "core/bindings.h"

#include "group_lasso/params.h"

namespace pycsx {

template <typename T>
void bind_group_lasso(py::module_& module) {
  bind_kernel(module, "group_lasso", group_lasso<T>,
              {PYCSX_FIELD(m),
               PYCSX_FIELD(n),
               PYCSX_FIELD(group_count),
               PYCSX_FIELD(channel_count),
               PYCSX_FIELD(is_complex),
               PYCSX_FIELD(is_matrix_complex),
               PYCSX_FIELD(positive),
               PYCSX_FIELD(group_offsets),
               PYCSX_FIELD(column_order),
               PYCSX_FIELD(columns),
               PYCSX_FIELD(norms),
               PYCSX_FIELD(gram),
               PYCSX_FIELD(max_support_size),
               PYCSX_FIELD(row_powers),
               PYCSX_FIELD(tol),
               PYCSX_FIELD(max_iter),
               PYCSX_FIELD(batch),
               PYCSX_FIELD(y),
               PYCSX_FIELD(correlations),
               PYCSX_FIELD(lam),
               PYCSX_FIELD(weights),
               PYCSX_FIELD(has_batched_weights),
               PYCSX_FIELD(x0),
               PYCSX_FIELD(x),
               PYCSX_FIELD(gap),
               PYCSX_FIELD(iterations)});
}

const OpRegistration kGroupLassoOp(bind_group_lasso<float>, bind_group_lasso<double>);

}  // namespace pycsx

#include "core/bindings.h"

#include "sparse_product/params.h"

namespace pycsx {

template <typename T>
void bind_sparse_product(py::module_& module) {
  bind_kernel(module, "sparse_product", sparse_product<T>,
              {PYCSX_FIELD(values), PYCSX_FIELD(column_indices), PYCSX_FIELD(row_offsets),
               PYCSX_FIELD(x), PYCSX_FIELD(out), PYCSX_FIELD(batch), PYCSX_FIELD(rows),
               PYCSX_FIELD(columns), PYCSX_FIELD(transposed)});
}

const OpRegistration kSparseProductOp(bind_sparse_product<float>, bind_sparse_product<double>);

}  // namespace pycsx

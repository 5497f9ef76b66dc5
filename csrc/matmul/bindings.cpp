#include "core/bindings.h"

#include "matmul/params.h"

namespace pycsx {

template <typename T>
void bind_matmul(py::module_& module) {
  bind_kernel(module, "matmul", matmul<T>,
              {PYCSX_FIELD(left), PYCSX_FIELD(right), PYCSX_FIELD(out), PYCSX_FIELD(rows),
               PYCSX_FIELD(inner), PYCSX_FIELD(columns), PYCSX_FIELD(is_right_transposed)});
}

const OpRegistration kMatmulOp(bind_matmul<float>, bind_matmul<double>);

}  // namespace pycsx

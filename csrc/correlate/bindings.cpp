#include "core/bindings.h"

#include "correlate/params.h"

namespace pycsx {

template <typename T>
void bind_correlate(py::module_& module) {
  bind_kernel(module, "correlate", correlate<T>,
              {PYCSX_FIELD(matrix), PYCSX_FIELD(y), PYCSX_FIELD(correlations),
               PYCSX_FIELD(checksum), PYCSX_FIELD(batch), PYCSX_FIELD(m), PYCSX_FIELD(n)});
}

const OpRegistration kCorrelateOp(bind_correlate<float>, bind_correlate<double>);

}  // namespace pycsx

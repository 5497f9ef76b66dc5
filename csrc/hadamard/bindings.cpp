#include "core/bindings.h"

#include "hadamard/params.h"

namespace pycsx {

template <typename T>
void bind_hadamard(py::module_& module) {
  bind_kernel(module, "hadamard", hadamard<T>,
              {PYCSX_FIELD(x), PYCSX_FIELD(out), PYCSX_FIELD(batch), PYCSX_FIELD(length)});
}

const OpRegistration kHadamardOp(bind_hadamard<float>, bind_hadamard<double>);

}  // namespace pycsx

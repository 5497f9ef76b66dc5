#include "core/bindings.h"

#include "axis_transform/params.h"

namespace pycsx {

template <typename T>
void bind_axis_transform(py::module_& module) {
  bind_kernel(module, "axis_transform", axis_transform<T>,
              {PYCSX_FIELD(x), PYCSX_FIELD(out), PYCSX_FIELD(outer), PYCSX_FIELD(length),
               PYCSX_FIELD(inner), PYCSX_FIELD(is_cosine), PYCSX_FIELD(inverse),
               PYCSX_FIELD(indices), PYCSX_FIELD(sample_count), PYCSX_FIELD(signal_rows)});
}

const OpRegistration kAxisTransformOp(bind_axis_transform<float>, bind_axis_transform<double>);

}  // namespace pycsx

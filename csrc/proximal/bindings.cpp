#include "core/bindings.h"

#include "proximal/params.h"

namespace pycsx {

template <typename T>
void bind_proximal(py::module_& module) {
  bind_kernel(module, "proximal", proximal<T>,
              {PYCSX_FIELD(mode), PYCSX_FIELD(batch), PYCSX_FIELD(n), PYCSX_FIELD(group_count),
               PYCSX_FIELD(tile_count), PYCSX_FIELD(is_complex), PYCSX_FIELD(positive),
               PYCSX_FIELD(group_offsets), PYCSX_FIELD(group_members), PYCSX_FIELD(thresholds),
               PYCSX_FIELD(has_entry_thresholds), PYCSX_FIELD(direction), PYCSX_FIELD(x),
               PYCSX_FIELD(point), PYCSX_FIELD(dual), PYCSX_FIELD(step_size),
               PYCSX_FIELD(previous_sums), PYCSX_FIELD(sums)});
}

const OpRegistration kProximalOp(bind_proximal<float>, bind_proximal<double>);

}  // namespace pycsx

#include "core/bindings.h"

#include "image_filter/params.h"

namespace pycsx {

// Python passes (address, rows, columns).
template <typename T>
void read_value(py::handle value, GridImages<T>& images) {
  const auto [address, rows, columns] = value.cast<std::tuple<uintptr_t, int64_t, int64_t>>();
  images = {reinterpret_cast<T*>(address), rows, columns};
}

template <typename T>
void bind_image_filter(py::module_& module) {
  bind_kernel(module, "image_filter", image_filter<T>,
              {PYCSX_FIELD(batch), PYCSX_FIELD(rows), PYCSX_FIELD(columns), PYCSX_FIELD(signal),
               PYCSX_FIELD(measurement), PYCSX_FIELD(filtered), PYCSX_FIELD(convolved),
               PYCSX_FIELD(response), PYCSX_FIELD(gains), PYCSX_FIELD(measurement_weights),
               PYCSX_FIELD(has_batch_gains)});
}

const OpRegistration kImageFilterOp(bind_image_filter<float>, bind_image_filter<double>);

}  // namespace pycsx

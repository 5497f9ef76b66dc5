#include "core/bindings.h"

#include "total_variation/params.h"

namespace pycsx {

// Python passes a sequence of one to kMaxVariationAxes lengths.
inline void read_value(py::handle value, VariationShape& shape) {
  const auto lengths = value.cast<std::vector<int64_t>>();
  if (lengths.empty() || lengths.size() > kMaxVariationAxes) throw py::cast_error();
  shape.axis_count = lengths.size();
  std::copy(lengths.begin(), lengths.end(), shape.lengths);
}

template <typename T>
void bind_total_variation(py::module_& module) {
  bind_kernel(module, "total_variation", total_variation<T>,
              {PYCSX_FIELD(mode), PYCSX_FIELD(batch), PYCSX_FIELD(size), PYCSX_FIELD(shape),
               PYCSX_FIELD(is_complex), PYCSX_FIELD(x), PYCSX_FIELD(minuend), PYCSX_FIELD(dual),
               PYCSX_FIELD(lam), PYCSX_FIELD(step), PYCSX_FIELD(relaxation)});
  bind_kernel(
      module, "fourier_step", fourier_step<T>,
      {PYCSX_FIELD(batch), PYCSX_FIELD(size), PYCSX_FIELD(measurement_count),
       PYCSX_FIELD(positions), PYCSX_FIELD(spectrum), PYCSX_FIELD(x), PYCSX_FIELD(preconditioner),
       PYCSX_FIELD(y), PYCSX_FIELD(data_dual), PYCSX_FIELD(bins), PYCSX_FIELD(data_relaxation),
       PYCSX_FIELD(relaxation), PYCSX_FIELD(root_size), PYCSX_FIELD(inverse_size)});
}

const OpRegistration kTotalVariationOp(bind_total_variation<float>, bind_total_variation<double>);

}  // namespace pycsx

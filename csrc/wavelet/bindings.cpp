#include "core/bindings.h"

#include "wavelet/params.h"

namespace pycsx {

// Python passes the lowpass filter, as a sequence of at most kMaxWaveletTaps floats.
template <typename T>
void read_value(py::handle value, WaveletFilters<T>& filters) {
  const auto lowpass = value.cast<std::vector<double>>();
  filters = WaveletFilters<T>(lowpass.data(), lowpass.size());
}

template <typename T>
void bind_wavelet(py::module_& module) {
  bind_kernel(module, "wavelet", wavelet<T>,
              {PYCSX_FIELD(x), PYCSX_FIELD(scratch), PYCSX_FIELD(batch), PYCSX_FIELD(rows),
               PYCSX_FIELD(columns), PYCSX_FIELD(part_count), PYCSX_FIELD(is_2d),
               PYCSX_FIELD(levels), PYCSX_FIELD(inverse), PYCSX_FIELD(filters)});
}

void bind_wavelet_limits(py::module_& module) { module.attr("MAX_WAVELET_TAPS") = kMaxWaveletTaps; }

const OpRegistration kWaveletOp(bind_wavelet<float>, bind_wavelet<double>, bind_wavelet_limits);

}  // namespace pycsx

#include "core/bindings.h"

#include "gram/params.h"

namespace pycsx {

template <typename T>
void bind_gram(py::module_& module) {
  bind_kernel(module, "gram", gram<T>,
              {PYCSX_FIELD(vectors), PYCSX_FIELD(is_transposed), PYCSX_FIELD(out),
               PYCSX_FIELD(count), PYCSX_FIELD(length)});
}

const OpRegistration kGramOp(bind_gram<float>, bind_gram<double>);

}  // namespace pycsx

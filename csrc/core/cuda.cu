#include <cuda_runtime.h>

#include "core/targets.h"

namespace pycsx {

std::vector<std::string> list_targets() {
  std::vector<std::string> names;
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    names.push_back("sm_" + std::to_string(architecture / 10));
  }
  return names;
}

}  // namespace pycsx

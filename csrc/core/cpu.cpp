#include "core/targets.h"

namespace pycsx {

std::vector<std::string> list_targets() {
  std::vector<std::string> names{"baseline"};
#if defined(__x86_64__)
  // These mirror the compiler flags in native_build.py.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

}  // namespace pycsx

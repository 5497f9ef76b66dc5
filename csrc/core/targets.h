#pragma once

#include <string>
#include <vector>

namespace pycsx {

// On the CPU, returns the instruction sets that this processor supports, slowest first. On CUDA,
// returns the architectures that the kernels were compiled for.
std::vector<std::string> list_targets();

}  // namespace pycsx

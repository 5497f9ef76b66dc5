"""The hardware's limits: multiply-add throughput, and the time of a plain copy."""

import ctypes
import functools
import subprocess
import tempfile
import timeit
from pathlib import Path

import torch

import native_build

_CHAINS, _STEPS = 12, 20_000_000
_SOURCE = f"""
#include "core/cpu/simd.h"
using namespace pycsx;
extern "C" int spin(int threads) {{
#pragma omp parallel num_threads(threads)
  {{
    Vec<float> sums[{_CHAINS}] = {{}}, factor = keep_in_register(splat(0.5f));
    for (int step = 0; step < {_STEPS}; ++step) {{
      PYCSX_UNROLL
      for (auto& sum : sums) asm volatile("" : "+v"(sum = sum * factor + factor));
    }}
  }}
  return kVectorBytes;
}}
"""


@functools.cache
def _measure_vector_throughput(threads):
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "spin.so")
        flags = "-march=native", "-shared", "-fPIC", f"-I{native_build.SOURCES}", "-std=c++17"
        command = (
            *native_build.get_cxx_command(),
            *native_build.CPU_FLAGS,
            *flags,
            "-xc++",
            "-",
            "-o",
            library,
        )
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        spin = functools.partial(ctypes.CDLL(library).spin, threads)
    return threads * spin() * _CHAINS * _STEPS / min(timeit.repeat(spin, number=1, repeat=10))


def time_arithmetic(multiply_add_count, dtype=torch.float32):
    """The seconds that this many multiply-adds take when they never leave the registers."""
    return "arithmetic", multiply_add_count * dtype.itemsize / _measure_vector_throughput(
        torch.get_num_threads()
    )


def time_copy(x):
    """The seconds that a copy of `x` into new memory takes."""
    return "copy", min(timeit.repeat(x.clone, number=1, repeat=30))

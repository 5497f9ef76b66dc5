"""Loads the native modules. They need torch's OpenMP runtime, but not torch itself."""

import ctypes
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from pycsx._core import fork

TORCH_DIRECTORY = Path(importlib.util.find_spec("torch").origin).parent  # type: ignore[union-attr,arg-type]
LAM_GIVEN, LAM_MINIMUM_RISK, LAM_RESIDUAL_NORM = range(3)  # LamRule in csrc/lasso/params.h


def import_kernels(name: str) -> ModuleType:
    """Return the native module for an instruction set, or for "cuda"."""
    if "torch" not in sys.modules:
        # The kernels bind to the runtime that is loaded first; a second has its own thread pool.
        if (runtime := TORCH_DIRECTORY / "lib" / "libgomp.so.1").exists():
            ctypes.CDLL(runtime)
        else:
            importlib.import_module("torch")
    return importlib.import_module(f"pycsx._native.{name}.kernels")


def is_built(name: str) -> bool:
    return importlib.util.find_spec(f"pycsx._native.{name}") is not None


def list_instruction_sets() -> list[str]:
    """Return the instruction sets that were built and that this processor has, slowest first."""
    return [name for name in import_kernels("baseline").list_targets() if is_built(name)]


def select_instruction_set() -> str:
    """Return the instruction set that `PYCSX_ISA` names, or else the fastest."""
    return os.environ.get("PYCSX_ISA", "").lower() or list_instruction_sets()[-1]


@functools.cache
def load_kernels(name: str | None = None) -> ModuleType:
    """Return the CPU kernels for an instruction set, by default `select_instruction_set()`."""
    if (name := name or select_instruction_set()) not in (names := list_instruction_sets()):
        raise ValueError(
            f"PYCSX_ISA must be one of {', '.join(names)} with this processor and build, "
            f"got {name!r}"
        )
    return import_kernels(name)


def get_thread_count() -> int:
    """Return torch's thread count or, until torch is imported, that of OpenMP."""
    if fork.forked:
        return 1
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else _load_openmp().omp_get_max_threads()  # type: ignore[no-any-return]


def set_thread_count(count: int) -> None:
    """Set torch's thread count or, until torch is imported, that of libraries yet to be loaded."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)
    else:
        for library in ("OMP", "MKL", "OPENBLAS"):
            os.environ[f"{library}_NUM_THREADS"] = str(count)
        os.environ["MKL_DYNAMIC"] = "FALSE"  # as torch sets it; otherwise the cores limit `count`


def get_launch_context() -> tuple[int, int, int]:
    """Return the first argument of a CPU kernel."""
    return get_thread_count(), 0, 0


@functools.cache
def _load_openmp() -> ctypes.CDLL:
    return ctypes.CDLL(load_kernels().__file__)  # its symbols include those of its dependencies

"""Compiles the CUDA kernels as C++ and runs them on CPU tensors. See emulator.cpp."""

import contextlib
import ctypes
import functools
from pathlib import Path

import native_build
from pycsx.ops.backend import Backend
from tests import builds

DIRECTORY = Path(__file__).resolve().parent


class Settings(ctypes.Structure):
    """Mirrors `Settings` in emulator.cpp."""

    _fields_ = (
        ("reversed", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("shared_limit", ctypes.c_int),
        ("launch_error", ctypes.c_int),
        ("skipped_line", ctypes.c_int),
        ("skipped_file", ctypes.c_char * 256),
        ("current_device", ctypes.c_int),
        ("initialized_devices", ctypes.c_int),
        ("launch_device", ctypes.c_int),
        ("launch_stream", ctypes.c_size_t),
        ("launch_count", ctypes.c_int),
    )


@functools.cache
def _load_module():
    cxx = native_build.get_cxx_command()
    # A fortified longjmp and a shadow stack both reject switching stacks.
    flags = ("-O1", f"-I{DIRECTORY}", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-xc++")
    sources = (*native_build.find_sources("cuda*.cu"), DIRECTORY / "emulator.cpp")
    command = (*cxx, *native_build.CXX_FLAGS, *flags)
    return builds.load_module(native_build.Backend("emulator", sources, command, cxx))


@functools.cache
def get_settings():
    return Settings.in_dll(ctypes.CDLL(_load_module().__file__), "emulator_settings")


@contextlib.contextmanager
def use_emulator(device=0, stream=0, **overrides):
    """Yield a new back end, which has no cached plans, with `overrides` applied to the settings."""
    settings = get_settings()
    previous = {name: getattr(settings, name) for name in overrides}
    for name, value in overrides.items():
        setattr(settings, name, value)
    try:
        yield Backend("emulator", _load_module(), lambda _: (1, device, stream))
    finally:
        for name, value in previous.items():
            setattr(settings, name, value)

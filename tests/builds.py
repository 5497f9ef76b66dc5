"""Native modules that only the tests need. `make sanitize` sets PYCSX_SANITIZE."""

import dataclasses
import functools
import importlib.util
import os

import filelock

import native_build
from pycsx.ops import backend

SANITIZED = "PYCSX_SANITIZE" in os.environ
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def load_module(target):
    """Build the back end `target` incrementally, and import its module."""
    if SANITIZED:
        target = dataclasses.replace(
            target,
            name=f"sanitized_{target.name}",
            compile_command=(*target.compile_command, "-O1", *SANITIZERS),
            link_command=(*target.link_command, *SANITIZERS),
        )
    directory = native_build.ROOT / "build/native"  # reuses the compiled bindings
    with filelock.FileLock(directory.with_suffix(".lock")):
        library = native_build.build_modules([target], directory)[target.name]
    spec = importlib.util.spec_from_file_location(f"{target.name}.kernels", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def load_sanitized_cpu_backend():
    """Skips AVX-512, because AddressSanitizer does not check its masked loads and stores."""
    name = backend.list_instruction_sets()[:2][-1]
    (target,) = (target for target in native_build.list_cpu_backends() if target.name == name)
    return backend.Backend(name, load_module(target), backend.cpu.get_launch_context)

"""Keeps a forked process from deadlocking in OpenMP.

A fork copies GNU OpenMP's thread pool without its threads, and the child's first parallel region,
pycsx's or torch's, then waits for them forever.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40  # the flag in /proc/PID/stat of a process that was forked and has not exec'd

forked = False
_has_stale_pool = False


def _release_thread_pool() -> None:
    """End this thread's idle OpenMP workers. The next parallel region starts new ones."""
    module = sys.modules.get("torch._C") or sys.modules.get("pycsx._native.baseline.kernels")
    if module and not _has_stale_pool:
        # The symbol resolves to the OpenMP runtime that the module is linked against.
        ctypes.CDLL(module.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _mark_forked() -> None:
    global forked
    forked = True


def _is_forked_from_torch() -> bool:
    """Return whether this process is a fork of one that has loaded torch."""
    with contextlib.suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _PF_FORKNOEXEC:
            return b"libtorch_cpu" in Path(f"/proc/{os.getppid()}/maps").read_bytes()
    return False


os.register_at_fork(before=_release_thread_pool, after_in_child=_mark_forked)
if "torch" in sys.modules and _is_forked_from_torch():
    # The fork came before this import. With one thread, OpenMP does not use the stale pool.
    forked = _has_stale_pool = True
    sys.modules["torch"].set_num_threads(1)

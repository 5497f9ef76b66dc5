"""Handling of the signals that terminate a process.

Python runs signal handlers in the main thread only, so these context managers do nothing in other
threads. A signal that the application ignores or handles itself is left alone.
"""

import atexit
import contextlib
import ctypes
import dataclasses
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

type _Handler = Callable[[int, FrameType | None], object]

# A handler cannot resume after a hardware fault; the others cannot be caught or do not terminate.
_EXCLUDED_NAMES = "SEGV BUS FPE ILL TRAP SYS KILL STOP TSTP TTIN TTOU CONT CHLD URG WINCH INFO"
_TERMINATION_SIGNALS = sorted(
    signal.valid_signals() - {getattr(signal, f"SIG{name}", 0) for name in _EXCLUDED_NAMES.split()}
)
# Unlike `signal.getsignal`, this sees handlers that native code installed. SIG_DFL is null.
_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_temporary_paths: set[Path] = set()
os.register_at_fork(after_in_child=_temporary_paths.clear)


@dataclasses.dataclass
class DeferredSignal:
    """The first termination signal that arrived inside `defer_signals`.

    Attributes:
        number: The signal number, or None if no signal arrived.
        is_handled: Set it to discard the signal when the block exits.
        interrupts: Set it to make the next signal raise `KeyboardInterrupt`, once.
        timeout: A repeated signal this many seconds after the first terminates the process.
    """

    number: int | None = None
    is_handled: bool = False
    interrupts: bool = False
    timeout: float = math.inf
    _arrival_time: float = 0.0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.number is None:
            self.number, self._arrival_time = number, time.monotonic()
        elif time.monotonic() - self._arrival_time > self.timeout:
            _remove_files_and_terminate(number, frame)
        if self.interrupts:
            self.interrupts = False
            raise KeyboardInterrupt


@contextlib.contextmanager
def defer_signals() -> Iterator[DeferredSignal]:
    """Postpone termination signals until the outermost `defer_signals` block exits."""
    for handler in map(signal.getsignal, _TERMINATION_SIGNALS):
        if isinstance(handler, DeferredSignal) and _is_main_thread():
            yield handler
            return
    deferred = DeferredSignal()
    try:
        with _install_handler(deferred, signal.default_int_handler, _remove_files_and_terminate):
            yield deferred
    finally:
        if deferred.number is not None and not deferred.is_handled:
            signal.raise_signal(deferred.number)


@contextlib.contextmanager
def remove_on_exit(path: Path) -> Iterator[None]:
    """Remove `path` when the block exits, or when a signal terminates the process inside it."""
    with _install_handler(_remove_files_and_terminate):
        try:
            _temporary_paths.add(path)
            yield
        finally:
            path.unlink(missing_ok=True)
            _temporary_paths.discard(path)


@atexit.register  # KeyboardInterrupt can also interrupt a `finally` clause
def _remove_files() -> None:
    for path in list(_temporary_paths):
        path.unlink(missing_ok=True)


def _remove_files_and_terminate(number: int, frame: FrameType | None) -> None:
    _remove_files()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextlib.contextmanager
def _install_handler(handler: _Handler, *replaceable: _Handler) -> Iterator[None]:
    """Handle each termination signal that has the default action or a `replaceable` handler."""
    replaced = {
        number: signal.getsignal(number)
        for number in (_TERMINATION_SIGNALS if _is_main_thread() else ())
        if not _get_native_handler(number) or signal.getsignal(number) in replaceable
    }
    try:
        for number in replaced:
            signal.signal(number, handler)
        yield
    finally:
        for number in reversed(replaced):  # SIGINT last, because its default handler raises
            signal.signal(number, replaced[number])


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

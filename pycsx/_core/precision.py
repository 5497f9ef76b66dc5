"""Keeps autocast and TF32 out of pycsx's own matrix products."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch

# The accessors behind `torch.backends.*.fp32_precision`, without the cost of its attribute lookup.
_get_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter
_FULL = ("none", "ieee")


def use_full_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public entry point so that its result does not depend on autocast or TF32.

    A call costs about a microsecond more if neither is enabled.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():  # the compiler cannot trace a change of global flags
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                return function(*args, **kwargs)
        if not (torch._C._is_any_autocast_enabled() or _ieee_matmul.depth or _is_matmul_reduced()):
            return function(*args, **kwargs)
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            _ieee_matmul.enable(),
        ):
            return function(*args, **kwargs)

    return call


def use_full_conv_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that calls torch's convolutions, which cuDNN runs in TF32 by default."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with _ieee_conv.enable():
            return function(*args, **kwargs)

    return call


def _is_matmul_reduced() -> bool:
    return (
        _get_precision("cuda", "matmul") not in _FULL
        or _get_precision("mkldnn", "matmul") not in _FULL
    )


class _FlagOverride:
    """torch's flags are process-wide, so the first thread sets them and the last restores them."""

    def __init__(self, set_flags: Callable[[contextlib.ExitStack], None]) -> None:
        self.depth = 0
        self._set_flags = set_flags
        self._lock = threading.Lock()
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def enable(self) -> Iterator[None]:
        with self._lock:
            if not self.depth:
                self._set_flags(self._undo)
            self.depth += 1
        try:
            yield
        finally:
            with self._lock:
                self.depth -= 1
                if not self.depth:
                    self._undo.close()


def _set_ieee_matmul(undo: contextlib.ExitStack) -> None:
    if not _is_matmul_reduced():
        return
    for backend in ("cuda", "mkldnn"):
        undo.callback(_restore_precision, backend, "matmul", _get_precision(backend, "matmul"))
    # This getter raises if the program has set `fp32_precision`, and is then still "highest".
    with contextlib.suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _set_ieee_conv(undo: contextlib.ExitStack) -> None:
    for backend in ("cuda", "mkldnn"):
        if (precision := _get_precision(backend, "conv")) not in _FULL:
            undo.callback(_restore_precision, backend, "conv", precision)
            _set_precision(backend, "conv", "ieee")


def _restore_precision(backend: str, operation: str, precision: str) -> None:
    """A value that was inherited from `torch.backends` must go on following it."""
    _set_precision(backend, operation, "none")
    if _get_precision(backend, operation) != precision:
        _set_precision(backend, operation, precision)


_ieee_matmul = _FlagOverride(_set_ieee_matmul)
_ieee_conv = _FlagOverride(_set_ieee_conv)

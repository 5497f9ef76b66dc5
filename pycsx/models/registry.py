"""The registry of solvers and models, by name.

`save`, `load`, `evaluate`, `phase_transition` and the command line all read it. This module does
not import torch, so listing the names is fast.
"""

import dataclasses
import enum
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any


class MethodKind(enum.StrEnum):
    """How a method is called.

    Attributes:
        SOLVER: A function `solver(A, y, **options)` that needs no training.
        RECOVERY: A `Recovery` subclass, built as `cls(A, **options)`.
        CODEC: A `CodecModel` subclass, built by `cls.from_signal_shape(...)`.
        MODEL: Any other `Model` subclass. It can be trained, saved and loaded.
    """

    SOLVER = "solver"
    RECOVERY = "recovery"
    CODEC = "codec"
    MODEL = "model"


@dataclasses.dataclass(frozen=True)
class Method:
    """An entry of the registry.

    Attributes:
        name: The lowercase name that `evaluate` and the command line accept.
        kind: How the method is called.
        stored_name: The name that identifies the class in a model file.
        target: The function or class or, for a built-in method, its import path.
    """

    name: str
    kind: MethodKind
    stored_name: str
    target: Callable[..., Any] | str

    def resolve(self) -> Callable[..., Any]:
        """Return the solver function or model class. A built-in one is imported on first use."""
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target

    def refers_to(self, model_class: type) -> bool:
        """Compare this entry with a class.

        Args:
            model_class: A `Model` subclass.

        Returns:
            Whether the entry is `model_class`, or a redefinition of it as in a notebook.
        """
        if isinstance(self.target, str):
            is_built_in = model_class.__module__.startswith("pycsx.")
            name = getattr(model_class, "stored_class_name", model_class.__name__)
            return is_built_in and name == self.stored_name
        names = self.target.__module__, getattr(self.target, "__qualname__", None)
        return names == (model_class.__module__, model_class.__qualname__)

    def accepts_option(self, option: str) -> bool:
        """Look up a parameter of the function or constructor.

        Args:
            option: The parameter's name.

        Returns:
            Whether it exists.
        """
        return option in inspect.signature(self.resolve()).parameters


_BUILT_IN_NAMES = {
    MethodKind.SOLVER: ("lasso", "amp", "vamp", "tv", "omp"),
    MethodKind.RECOVERY: ("LinearMMSE", "SDA", "LISTA", "DeepInverse", "Refiner", "Unrolled"),
    MethodKind.CODEC: ("PCA", "DeepCodec", "Codec"),
}


def _make_built_in(kind: MethodKind, stored_name: str) -> Method:
    name = "linear-mmse" if stored_name == "LinearMMSE" else stored_name.lower()
    package = "pycsx" if kind is MethodKind.SOLVER else "pycsx.models"
    return Method(name, kind, stored_name, f"{package}:{stored_name}")


_BUILT_IN = [_make_built_in(kind, name) for kind, row in _BUILT_IN_NAMES.items() for name in row]
_methods = {method.name: method for method in _BUILT_IN}


def is_reserved_name(name: str) -> bool:
    """Return whether `name` belongs to a built-in method, ignoring case."""
    return any(name.lower() in (m.name, m.stored_name.lower()) for m in _BUILT_IN)


def register_method[T: Callable[..., Any]](target: T, name: str | None = None) -> T:
    """Make a solver function or model class available by name. Also works as a decorator.

    A `Model` subclass is registered when it is defined, so it needs this call only to get another
    name. A later registration of the same name replaces the earlier one.

    Args:
        target: A `Model` subclass, or a function `solver(A, y)` that takes an `Operator` and
            measurements `[B, m]` and returns signals `[B, N]`, or a `Result`.
        name: The method's name, matched without regard to case. Default: `target.__name__`.

    Returns:
        `target`.

    Raises:
        TypeError: If `target` is not callable.
        ValueError: If `name` belongs to a built-in method.
    """
    if not callable(target):
        raise TypeError(f"target must be a function or a Model subclass, got {target!r}")
    name = name or getattr(target, "__name__", type(target).__name__)
    if is_reserved_name(name):
        raise ValueError(f"name must differ from those of the built-in methods, got {name!r}")
    kind = getattr(target, "method_kind", MethodKind.SOLVER)
    _methods.pop(name.lower(), None)
    _methods[name.lower()] = Method(name.lower(), kind, name, target)
    return target


def list_methods(*kinds: MethodKind) -> list[Method]:
    """List the registered methods, built-in ones first.

    Args:
        *kinds: The kinds to include. Default: all.

    Returns:
        The entries, in order of registration.
    """
    return [method for method in _methods.values() if not kinds or method.kind in kinds]


def get_method(name: str, *kinds: MethodKind) -> Method:
    """Look up a method. Nothing is imported.

    Args:
        name: Its `name` or `stored_name`, in any case.
        *kinds: The kinds to accept. Default: all.

    Returns:
        The registry entry.

    Raises:
        ValueError: If no method of these kinds has that name.
    """
    methods = list_methods(*kinds)
    for method in methods:
        if str(name).lower() in (method.name, method.stored_name.lower()):
            return method
    names = ", ".join(method.name for method in methods)
    raise ValueError(f"method must be one of {names}, got {name!r}")

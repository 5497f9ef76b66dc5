"""Resolves the `methods` argument, and prepares a method for one problem."""

import contextlib
import copy
import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pycsx import sensing
from pycsx._core.arguments import Array, as_tensor
from pycsx.evaluation.metrics import make_quantizing_encoder
from pycsx.models import (
    CodecModel,
    DeepCodec,
    DeepCodec2d,
    Method,
    MethodKind,
    Model,
    Recovery,
    get_method,
    list_methods,
)
from pycsx.training import fit

type MethodLike = str | Callable[..., Any]
type Methods = MethodLike | Sequence[MethodLike] | Mapping[str, MethodLike]

RECOVERING_KINDS = MethodKind.SOLVER, MethodKind.RECOVERY, MethodKind.CODEC


@dataclasses.dataclass
class Problem:
    """What a method is given.

    Attributes:
        A: The operator that all methods share, other than codecs and model instances.
        basis: The basis for the methods that accept one, or None for the identity.
        training_signals: Signals, `[count, *A.signal_shape]`.
        snr_db: The signal-to-noise ratio of the measurements, or None for no noise.
        fit_options: Keyword arguments of `fit`.
        uses_numpy: Whether a user's callable expects NumPy arrays.
    """

    A: sensing.Operator
    ratio: float
    basis: str | None
    training_signals: Tensor
    snr_db: float | None
    fit_options: dict[str, Any]
    uses_numpy: bool


class PreparedMethod(NamedTuple):
    """A method that is ready to be scored."""

    measure: Callable[[Tensor], Tensor]
    recover: Callable[[Tensor], Tensor]


def label_methods(methods: Methods) -> dict[str, MethodLike]:
    """Return the methods by label. "all" stands for every registered one that recovers signals."""
    if isinstance(methods, Mapping):
        pairs = list(methods.items())
    else:
        methods = [methods] if isinstance(methods, str) or callable(methods) else methods
        pairs = [(_get_label(method), method) for method in methods]
    labeled: list[tuple[str, MethodLike]] = []
    for label, method in pairs:
        if isinstance(method, str) and method.lower() == "all":
            labeled += [(entry.name, entry.name) for entry in list_methods(*RECOVERING_KINDS)]
        else:
            labeled.append((label, method))
    if not labeled or len(dict(labeled)) < len(labeled):
        raise ValueError(
            "methods must be one or more, with different names (a mapping gives them), "
            f"got {[name for name, _ in labeled]}"
        )
    return dict(labeled)


def resolve_method(method: MethodLike, *kinds: MethodKind) -> Method | Callable[..., Any]:
    """Return the registry entry for a name or a model class. Other callables pass through."""
    if isinstance(method, type) and issubclass(method, Model) and method.method_kind in kinds:
        return Method(method.__name__.lower(), method.method_kind, method.__name__, method)
    return method if callable(method) else get_method(method, *kinds)


def validate_ratios(ratios: Any, length: int, name: str = "ratios") -> list[float]:
    values = [ratios] if isinstance(ratios, numbers.Real | str) else list(ratios)
    if not values or not all(
        isinstance(value, numbers.Real) and 1 <= float(value) <= length for value in values
    ):
        raise ValueError(
            f"{name} must be samples for each measurement, from 1 to {length} (4 keeps a quarter), "
            f"got {ratios}"
        )
    return list(dict.fromkeys(map(float, values)))


def create_recovery(method: Method, A: sensing.Operator, **options: Any) -> Recovery:
    """Build a recovery model. One that needs images gets a signal as an image of one row."""
    model_class: Any = method.resolve()
    if model_class.requires_images and len(A.signal_shape) == 1:
        A = sensing.as_operator(A, (1, A.shape[1]))
    return model_class(A, **options)  # type: ignore[no-any-return]


def create_codec(method: Method, shape: tuple[int, ...], ratio: float, m: int) -> CodecModel:
    model_class: Any = method.resolve()
    if model_class.accepts_any_length and not ratio.is_integer():
        raise ValueError(f"ratios must be whole numbers for {method.name}, got {ratio:g}")
    if model_class is DeepCodec and len(shape) > 1:
        model_class = DeepCodec2d
    elif model_class.accepts_any_length:
        shape = (math.prod(shape),)
    return model_class.from_signal_shape(shape, ratio, m)  # type: ignore[no-any-return]


def prepare_method(method: Method | Callable[..., Any], problem: Problem) -> PreparedMethod:
    """Build and train `method`, as far as it needs that."""
    A, x = problem.A, problem.training_signals
    if isinstance(method, Model):
        return _prepare_model(copy.deepcopy(method).to(x.device), problem)
    if not isinstance(method, Method):
        return PreparedMethod(A, _prepare_callable(method, problem))
    options = {"basis": problem.basis} if problem.basis and method.accepts_option("basis") else {}
    if method.kind is MethodKind.SOLVER:
        solve = functools.partial(method.resolve(), A, **options)
        return PreparedMethod(A, lambda y: as_signals(solve(y), len(y), A.shape[1]))
    if method.kind is MethodKind.RECOVERY:
        return _prepare_model(create_recovery(method, A, **options).to(x), problem)
    codec = create_codec(method, tuple(x.shape[1:]), problem.ratio, A.shape[0])
    return _prepare_model(codec.to(x), problem)


@contextlib.contextmanager
def record_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the block's distinct warning messages when it ends."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += dict.fromkeys(str(warning.message) for warning in caught)


def run_callable(method: Callable[..., Any], A: Array, y: Array) -> Tensor:
    """Return `method(A, y)` as `[B, N]`. The method gets copies, which it may modify."""
    copies = (array.clone() if isinstance(array, Tensor) else array.copy() for array in (A, y))
    return as_signals(method(*copies), len(y), A.shape[1])


def as_signals(result: object, count: int, length: int) -> Tensor:
    """Validate an array, or the `x` of a solver's result, and reshape it to `[count, length]`."""
    x = as_tensor(getattr(result, "x", result), "the method's result").detach()
    if x.shape[:1] != (count,) or x.shape[1:].numel() != length:
        raise ValueError(
            f"the method's result must have shape {(count, length)}, a row for each row of y, "
            f"got {tuple(x.shape)}"
        )
    return x.reshape(count, length)


def _get_label(method: MethodLike) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)


def _prepare_model(model: Any, problem: Problem) -> PreparedMethod:
    """Train `model` unless it is trained. A codec's measurements are quantized."""
    x, length = problem.training_signals, problem.A.shape[1]
    if isinstance(model, Recovery):
        if model.A.shape[1] != length:
            raise ValueError(f"the model must recover {length} values, got {model.A.shape[1]}")
        if not model.fitted:
            x = x.flatten(1)
            fit(model, x, calibration=0, snr_db=problem.snr_db, **problem.fit_options)
        return PreparedMethod(model.eval().A, model)
    layout = model.get_input_layout(tuple(x.shape[1:]))
    if not model.fitted:
        fit(model, layout.arrange_signals(x), **problem.fit_options)
    encode = make_quantizing_encoder(model.eval(), layout.arrange_signals(x))
    return PreparedMethod(
        lambda signals: encode(layout.arrange_signals(signals)),
        lambda y: model.decode(y, length=layout.length).movedim(1, layout.channel_axis),
    )


def _prepare_callable(method: Any, problem: Problem) -> Callable[[Tensor], Tensor]:
    def convert(tensor: Tensor) -> Array:
        return tensor.numpy() if problem.uses_numpy else tensor

    x = problem.training_signals
    A = problem.A.to_dense(x.dtype, x.device)
    if hasattr(method, "fit"):
        with torch.enable_grad():
            method.fit(convert(A.clone()), convert(x.clone()))
    return lambda y: run_callable(method, convert(A), convert(y.flatten(1)))

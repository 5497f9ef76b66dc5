"""`prepare`, and the immutable copy that it returns."""

import copy
import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pycsx._core.arguments import ArrayT
from pycsx._core.graphs import is_capturing_graph
from pycsx.models.base import Model
from pycsx.models.inference.planner import Planner, Runner, get_function
from pycsx.models.layers.folding import enable_fold_cache
from pycsx.ops.library import can_skip_dispatch

# The model's methods that neither modify it nor return its own tensors.
_READ_ONLY_METHODS = frozenset(
    {"get_config", "matrix", "measure", "measurements", "check_captured_residuals"}
)


def prepare(model: Model | Prepared) -> Prepared:
    """Return an immutable copy of a model, for inference with the lowest latency.

    The copy never has to check its weights for changes. It folds them and plans its workspace on
    the first call with each input shape. After that, a call on a few signals is one native call on
    the CPU, and one replay of a CUDA graph on a GPU. Later changes to `model` do not affect it.

    Args:
        model: Any `Model`, on the device and in the precision in which it will run.

    Returns:
        The copy, in evaluation mode. A `Prepared` is returned unchanged.

    Raises:
        TypeError: If `model` is not a `Model`.

    Examples:
        >>> from pycsx.models import Codec
        >>> codec = prepare(Codec(length=128, measurements=16))
        >>> codec.decode(codec.encode(np.zeros(128, np.float32))).shape
        (128,)
    """
    return model if isinstance(model, Prepared) else Prepared(model)


class Prepared:
    """The result of `prepare`. Its results equal the model's, up to rounding.

    It takes the model's inputs, and gives the same errors and warnings. It can be pickled, and
    called from several threads at once. The model's other attributes, such as `signal_shape`, `A`
    and `metadata`, can be read, as copies.

    Args:
        model: The model to copy.
    """

    _model: Any
    _planner: Planner
    _runners: dict[Hashable, Runner]

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a pycsx.models.Model, got {type(model).__name__}")
        model = _copy_module(model).eval().requires_grad_(False)
        enable_fold_cache(model)
        planner = Planner(model)
        vars(self).update(_model=model, _planner=planner, _runners=planner.runners)

    def __call__(self, values: ArrayT, /, *args: Any, **kwargs: Any) -> ArrayT:
        """Run the model: recover signals or, for a codec, encode and decode them.

        Args:
            values: The model's input, with any batch axes or none.
            *args: Further arguments of the `forward` of your own model.
            **kwargs: Further keyword arguments of it.

        Returns:
            Signals, of the array type of `values`.
        """
        if args or kwargs:
            return self._model(values, *args, **kwargs)  # type: ignore[no-any-return]
        return self._call("forward", values)  # type: ignore[no-any-return]

    def encode(self, x: ArrayT) -> ArrayT:
        """Measure signals with a codec.

        Args:
            x: Signals, with any batch axes or none.

        Returns:
            Their measurements.
        """
        return self._call("encode", x)  # type: ignore[no-any-return]

    def decode(self, y: ArrayT, length: int | Sequence[int] | None = None) -> ArrayT:
        """Recover signals with a codec.

        Args:
            y: Measurements from `encode`.
            length: The number of samples to return, or an image's height and width. A codec of
                fixed size does not need it.

        Returns:
            The signals.
        """
        length = tuple(length) if isinstance(length, list) else length  # it is part of a key
        return self._call("decode", y, () if length is None else (length,))  # type: ignore[no-any-return]

    def intervals(self, y: ArrayT, level: float = 0.95) -> Any:
        """Recover signals, with an interval for each entry from the model's calibration.

        Args:
            y: Measurements, `[..., m]`.
            level: The coverage probability.

        Returns:
            A `uq.Intervals`.

        Raises:
            ValueError: If the model has no calibration.
        """
        return self._call("intervals", y, (level,))

    def copy_model(self) -> Model:
        """Return an ordinary copy of the model, to save, move or train."""
        return _copy_module(self._model).requires_grad_()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a prepared model has no attribute {name!r}")
        value = getattr(self._model, name)
        if not inspect.ismethod(value):
            return copy.deepcopy(value)
        if name not in _READ_ONLY_METHODS:
            raise AttributeError(
                f"a prepared model is immutable and has no method {name!r}; call it on copy_model()"
            )
        return value

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name!r}: a prepared model is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self._model,)  # programs and graphs belong to one process

    def __repr__(self) -> str:
        return f"Prepared({type(self._model).__name__}({self._model.extra_repr()}))"

    def _call(self, method: str, values: Any, arguments: tuple[Any, ...] = ()) -> Any:
        if type(values) is np.ndarray and not is_dynamo_compiling():
            key: Hashable = method, values.shape, values.dtype, arguments
        elif can_skip_dispatch(values) and not is_capturing_graph(values):
            key = method, values.shape, values.dtype, arguments, values.get_device()
        else:  # another array type, or a call that autograd, a compiler or a CUDA graph records
            return get_function(self._model, method)(values, *arguments)
        runner = self._runners.get(key) or self._planner.plan(key, method, values, arguments)
        result = runner(values)
        return get_function(self._model, method)(values, *arguments) if result is None else result


@torch.inference_mode(False)
def _copy_module(model: Model) -> Model:
    # Pruning and weight norm leave computed weights as attributes, which `deepcopy` rejects.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})

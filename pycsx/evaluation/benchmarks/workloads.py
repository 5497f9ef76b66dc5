"""Turns a method into a call that can be timed, on synthetic signals and without training."""

import copy
import dataclasses
import functools
import inspect
import math
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pycsx import sensing
from pycsx._core.arguments import Device, factor_near_square
from pycsx.evaluation.methods import MethodLike, create_codec, create_recovery, resolve_method
from pycsx.evaluation.timing import Call
from pycsx.models import CodecModel, Method, MethodKind, Model, Recovery
from pycsx.ops import backend

type OperatorFamily = str | Callable[[int, int], object]

OPERATOR_FAMILIES = ("gaussian", "dct", "fourier", "hadamard")
_MAX_MATRIX_ENTRIES = 1 << 26
_MAX_BATCH_VALUES = 1 << 28
_NONZEROS_PER_MEASUREMENT = 0.1  # well inside the region where every solver succeeds
_SNR_DB = 40


@dataclasses.dataclass(frozen=True)
class Workload:
    """The sizes of a synthetic problem: sparse signals, measured with slight noise."""

    length: int
    batch_size: int
    ratio: float
    operator: OperatorFamily
    device: Device
    seed: int

    @property
    def measurement_count(self) -> int:
        return math.ceil(self.length / self.ratio)

    def check_matrix_size(self) -> None:
        if self.measurement_count * self.length > _MAX_MATRIX_ENTRIES:
            raise ValueError(
                f"a dense matrix may have {_MAX_MATRIX_ENTRIES:,} entries, got "
                f"{self.measurement_count:,} x {self.length:,}"
            )

    def create_operator(self) -> sensing.Operator:
        m, n = self.measurement_count, self.length
        A: object
        if callable(self.operator):
            A = self.operator(m, n)
        elif self.operator == "gaussian":
            self.check_matrix_size()
            A = sensing.Gaussian(m, n, self.seed)
        else:
            mask = sensing.random_mask(n, m, self.seed)
            transforms: dict[str, Callable[[Tensor], sensing.Operator]] = {
                "dct": sensing.DCT,
                "fourier": functools.partial(sensing.Fourier, real=True),
                "hadamard": sensing.Hadamard,
            }
            A = transforms[self.operator](mask)
        return sensing.as_operator(A).to(self.device)

    def create_signals(self, *shape: int) -> Tensor:
        """Return sparse signals `[batch_size, *shape]` over a noise floor."""
        if self.batch_size * math.prod(shape) > _MAX_BATCH_VALUES:
            raise ValueError(
                f"a batch may have {_MAX_BATCH_VALUES:,} values, got {self.batch_size:,} signals "
                f"of {math.prod(shape):,}"
            )
        generator = torch.Generator().manual_seed(self.seed)
        density = _NONZEROS_PER_MEASUREMENT / self.ratio
        x = torch.randn(self.batch_size, *shape, generator=generator)
        is_zero = torch.rand(x.shape, generator=generator) > density
        return torch.where(is_zero, x * density**0.5 * 10 ** (-_SNR_DB / 20), x).to(self.device)

    def create_model_signals(self, model: Model) -> Tensor:
        """Return signals of the shape and precision that `model` takes."""
        size = model.signal_shape or (self.length,)
        if isinstance(model, CodecModel):
            size = model.get_input_layout((model.channels * self.length,)).shape
        shape = model.create_example_signals(2, size).shape[1:]
        if model.signal_shape is not None and shape.numel() != self.length:
            raise ValueError(f"the model has length {shape.numel()}, got {self.length}")
        return self.create_signals(*shape).to(model.precision)


def resolve_timed_method(method: MethodLike) -> Method | Callable[..., Any]:
    """Look up a name or a model class. Instances and other callables pass through."""
    return resolve_method(method, *MethodKind)


def get_fixed_length(method: object) -> int | None:
    """Return the only signal length that `method` accepts, if it is a model of fixed size."""
    shape = method.signal_shape if isinstance(method, Model) else None
    return None if shape is None else math.prod(shape)


def create_model(method: Method | Model, workload: Workload) -> Model:
    """Return a copy of an instance, or a new model with initial weights, ready for inference."""
    model: Model
    if isinstance(method, Model):
        model = copy.deepcopy(method)
    elif method.kind is MethodKind.RECOVERY:
        model = create_recovery(method, workload.create_operator())
    elif method.kind is MethodKind.CODEC:
        target: Any = method.resolve()
        if not target.accepts_any_length:
            workload.check_matrix_size()
        model = create_codec(method, (workload.length,), workload.ratio, workload.measurement_count)
    else:
        model = method.resolve()()
    model = model.to(workload.device).eval()
    model.fitted.fill_(True)  # the values of the weights do not affect the time
    if isinstance(model, Recovery):
        # A trained model checks each result, but these signals are not those of its training.
        model.residual_threshold.fill_(1e30)
    return model


def create_call(method: Method | Callable[..., Any], workload: Workload) -> Call:
    """Return a call that recovers one batch, or that runs a user's function on it."""
    if isinstance(method, Method) and method.kind is MethodKind.SOLVER:
        A = workload.create_operator()
        return functools.partial(method.resolve(), A, A(workload.create_signals(workload.length)))
    if isinstance(method, Method | Model):
        model = create_model(method, workload)
        x = workload.create_model_signals(model)
        if isinstance(model, CodecModel):
            return functools.partial(model.decode, model.encode(x))
        return functools.partial(model, model.create_input(x))
    if isinstance(method, nn.Module):
        module = copy.deepcopy(method).to(workload.device).eval()
        return functools.partial(module, _create_module_input(module, workload))
    x = workload.create_signals(workload.length)
    if _count_required_arguments(method) < 2:
        return functools.partial(method, x)
    workload.check_matrix_size()
    A = workload.create_operator()
    return functools.partial(method, A.to_dense(x.dtype, x.device), A(x))


def describe_hardware(device: Device) -> str:
    """Name the processor or GPU, and the version of torch."""
    if torch.device(device).type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = f"{processor}, {backend.cpu.name}"
    return f"{name}, torch {torch.__version__}"


def _create_module_input(module: nn.Module, workload: Workload) -> Tensor:
    """Shape the signals for the first layer of `module` that has weights."""
    layers = (layer for layer in module.modules() if list(layer.parameters(recurse=False)))
    first, shape = next(layers, None), (workload.length,)
    if first is None:
        return workload.create_signals(*shape)
    if channel_count := getattr(first, "in_channels", None):
        sizes = shape if len(first.kernel_size) == 1 else factor_near_square(workload.length)  # type: ignore[arg-type]
        return workload.create_signals(channel_count, *sizes).to(next(first.parameters()).dtype)
    return workload.create_signals(*shape).to(next(first.parameters()).dtype)


def _count_required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # built-in functions, such as torch.fft.fft, have no signature
        return 1
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)

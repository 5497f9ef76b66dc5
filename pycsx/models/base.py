"""The interface that `fit`, `save`, `load` and `export_onnx` use."""

import abc
import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from pycsx._core.arguments import as_tensor, flatten_batch, match_array_type
from pycsx._core.dask_arrays import is_dask, map_chunks
from pycsx._core.precision import use_full_precision
from pycsx.models.inference.program_cache import ProgramCache
from pycsx.models.registry import MethodKind, is_reserved_name, register_method
from pycsx.sensing import Operator

_DEFAULT_LENGTH = 512
_MAX_FLOAT32_OFFSET = 1e3  # in standard deviations; beyond it float32 loses a signal's detail


class Model(nn.Module, abc.ABC):
    """A network that pycsx can train and store.

    A subclass defines `get_config` and `forward`, on batches of tensors; the other methods have
    defaults. Derive from `Recovery` for a given operator, and from `CodecModel` for an encoder and
    a decoder. Defining a subclass registers it under its class name, and makes its `forward`,
    `encode` and `decode` accept NumPy and Dask arrays and ignore autocast and TF32.

    Attributes:
        default_learning_rate: The peak learning rate that `fit` uses by default.
        default_steps: The number of optimizer steps that `fit` takes by default.
        default_batch_size: The batch size that `fit` uses by default.
        energy_floor: The loss divides each signal's squared error by its energy plus this fraction
            of the mean energy, so that weak signals do not dominate. Infinity disables weighting.
        signal_shape: The shape of one signal, or None if it is not fixed.
        channels: The number of channels of a signal, on the axis before the last.
        fitted: A boolean tensor: whether `initialize` has run.
        metadata: JSON values, such as units, that are saved with the model.
        calibration: The `uq.Calibration` that `fit` or `load` attached, or None.
    """

    default_learning_rate = 1e-3
    default_steps = 10_000
    default_batch_size = 64
    energy_floor = 0.07
    signal_shape: tuple[int, ...] | None = None
    channels = 1
    calibration: Any = None

    method_kind: ClassVar = MethodKind.MODEL
    # Whether the model handles inputs of any floating dtype. If not, they are cast to `precision`.
    accepts_any_precision: ClassVar = False
    # Whether a signal, or each of its channels, must have two axes.
    requires_images: ClassVar = False
    # The key in model files of each `state_dict` entry that is stored under another name.
    stored_names: ClassVar[Mapping[str, str]] = types.MappingProxyType({})
    # For each part that `export_onnx` can write: its method, input name and output name.
    export_parts: ClassVar[Mapping[str, tuple[str, str, str]]] = types.MappingProxyType(
        {"whole": ("forward", "x", "x_hat")}
    )
    # A call in evaluation mode runs a native program up to this many signals and bytes of tensors.
    # Beyond them, the batch kernels are faster, or comparing the tensors costs more than it saves.
    max_program_batch: ClassVar[float] = 0
    max_guarded_bytes: ClassVar = 1 << 21
    is_fitting = False

    fitted: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Only a class statement sets __firstlineno__; torch and cloudpickle also create classes.
        if "__firstlineno__" not in vars(cls) or _is_built_in(cls):
            return
        for name in vars(cls).keys() & {"forward", "encode", "decode"}:
            setattr(cls, name, _accept_arrays(getattr(cls, name), name))
        if not inspect.isabstract(cls) and not is_reserved_name(cls.__name__):
            register_method(cls)

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))
        self.metadata: dict[str, Any] = {}
        self._program_cache = ProgramCache()

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments, other than `A`, as JSON values."""

    @property
    def precision(self) -> torch.dtype:
        """The real dtype of the weights."""
        tensors = (*self.parameters(), *self.buffers())
        return next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self._get_tensor("fitted").device

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        """Set the weights that need no gradients. Override this; by default it does nothing.

        The first `fit` calls it. If the model has no parameters, every `fit` does.

        Args:
            x: The training signals, `[B, ...]`.
            y: The model's input for them: their measurements or, for a codec, `x` itself.
        """

    @torch.no_grad()
    @use_full_precision
    def initialize(self, x: Tensor, y: Tensor) -> None:
        """Run `initialize_from_data` and mark the model as fitted, as a training loop must first.

        Args:
            x: The training signals, `[B, ...]`.
            y: The model's input for them.
        """
        self.initialize_from_data(x, y)
        self.fitted.fill_(True)

    def augment(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Transform a training batch at random. By default it is left unchanged.

        Args:
            x: Signals, `[B, ...]`.
            generator: The CPU generator to draw from, so that training is reproducible.

        Returns:
            Signals of the same shape.
        """
        return x

    def compute_loss(self, errors: Tensor) -> Tensor:
        """Reduce a batch's errors to the training loss. The default is their mean.

        Args:
            errors: Each signal's weighted squared error, `[B]`.

        Returns:
            A scalar.
        """
        return errors.mean()

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups. A group's "lr_scale" multiplies its rate."""
        return [{"params": list(self.parameters())}]

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimizer whose learning rate `fit` schedules. The default is Adam."""
        is_real = not any(parameter.is_complex() for parameter in self.parameters())
        return torch.optim.AdamW(self.get_parameter_groups(), weight_decay=0, fused=is_real)

    def to_torch(self) -> nn.Module:
        """Return an independent copy, in evaluation mode, that traces to standard torch ops."""
        return copy.deepcopy(self).eval()

    # The methods below have no docstring, which keeps them out of the API reference: they connect
    # the model to `fit` and `load`, and the base classes override them.

    def has_unused_autograd(self, values: object) -> bool:
        # A NumPy result carries no gradient. A user's class may still differentiate internally.
        return (
            isinstance(values, np.ndarray) and torch.is_grad_enabled() and _is_built_in(type(self))
        )

    def batch_signals(self, x: Tensor) -> Tensor:
        # Gives `x` exactly one batch axis.
        if self.signal_shape is None:
            return x if x.dim() > 1 else x[None]
        return flatten_batch(x, self.signal_shape, "x")[0].reshape(-1, *self.signal_shape)

    def cast_training_signals(self, x: Tensor) -> Tensor:
        if x.is_complex():
            raise TypeError(f"x must be real, got {x.dtype}")
        if x.dtype.itemsize > 2 and x.dtype != torch.float32:
            x = x.double()
            std, mean = torch.std_mean(x, dim=(0, -1), correction=0)
            if (mean.abs() > _MAX_FLOAT32_OFFSET * std).any():
                return x
        return x.to(self.precision)

    def create_input(self, x: Tensor) -> Tensor:
        # The noiseless input from which the model should return the signals `x`.
        return x

    def validate_training_measurements(self, y: Tensor | None) -> Tensor | None:
        # Called if `fit` is given `y` or `snr_db`. Returns `y` with one batch axis.
        raise ValueError(f"y and snr_db need a model with an A, got {type(self).__name__}")

    def get_fixed_tensors(self) -> dict[str, Tensor]:
        # The tensors that define the problem, and that a resumed run must have too.
        return {}

    def get_calibration_operator(self) -> Operator | None:
        # The operator for `uq.calibrate`, or None if the model cannot be calibrated.
        return None

    def prepare_fit(self, x: Tensor) -> None:
        # Called at the start of every `fit` on the signals `x`, before `create_optimizer`.
        self.calibration = None

    def fit_residual_threshold(self, y: Tensor) -> None:
        pass

    def create_example_signals(self, count: int, shape: tuple[int, ...] | None) -> Tensor:
        # Random walks at the scale of the training data, on which `export_onnx` tests its graph.
        shape = shape or self.signal_shape or (self.metadata.get("frame", _DEFAULT_LENGTH),)
        shape = (self.channels, shape[-1]) if self.channels > 1 else shape
        x = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)).cumsum(dim=-1)
        return x * (self.metadata.get("spread", 1) / x.std()) + self.metadata.get("level", 0)  # type: ignore[no-any-return]

    def describe(self) -> dict[str, Any]:
        # Everything that `from_description` needs besides the tensors.
        return self.get_config()

    @classmethod
    def from_description(cls, description: dict[str, Any], state: Mapping[str, Tensor]) -> Self:
        # On the meta device, a file cannot allocate more memory than it holds. A user's class is
        # built normally, because it may keep tensors outside its `state_dict`.
        with torch.device("meta" if _is_built_in(cls) else "cpu"), torch.random.fork_rng([]):
            return cls(**description)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        """Accept the keys of a model file too."""
        for name, stored_name in self.stored_names.items():
            if prefix + stored_name in state:
                state[prefix + name] = state.pop(prefix + stored_name)
        super()._load_from_state_dict(state, prefix, *arguments)

    def _get_tensor(self, name: str) -> Tensor:
        """Look up a parameter or buffer, a microsecond faster than attribute access."""
        tensor = self._parameters.get(name)
        if tensor is None:
            tensor = self._buffers.get(name)  # type: ignore[assignment]
        # Pruning and parametrizations keep the tensor elsewhere.
        return getattr(self, name) if tensor is None else tensor


def _is_built_in(model_class: type) -> bool:
    return model_class.__module__.startswith("pycsx.")


def _accept_arrays(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Extend a user's method on tensors to NumPy and Dask arrays of any precision."""

    @functools.wraps(method)
    @use_full_precision
    def call(self: Model, values: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dask(values):
            axes = max(values.ndim - 1, 1)
            return map_chunks(lambda chunk: call(self, chunk, *args, **kwargs), values, axes)
        tensor = as_tensor(values, f"the input of {name}")
        if not (self.accepts_any_precision or tensor.is_complex()):
            tensor = tensor.to(self.precision)
        return match_array_type(values, method(self, tensor, *args, **kwargs))

    return call

"""The interface of a model that recovers signals from the measurements of a given operator."""

import abc
import json
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pycsx._core.arguments import ArrayT, as_floating, as_tensor, match_array_type
from pycsx._core.dask_arrays import is_dask, map_chunks
from pycsx._core.precision import use_full_precision
from pycsx._core.warn import CountedWarning, emit_warning
from pycsx.models.base import Model
from pycsx.models.recovery.assumptions import collect_conditions, is_recorded, try_assume
from pycsx.models.recovery.derived_state import CachedOperator
from pycsx.models.registry import MethodKind
from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.library import is_traced
from pycsx.sensing import Matrix, Operator, as_operator, serialization

MAX_DENSE_ENTRIES = 1 << 28
WARNING_FACTOR = 3  # times `residual_threshold`
_MIN_RESIDUAL_THRESHOLD = 0.01  # noiseless residuals span many orders of magnitude below this
_FORWARD_CALL = "forward", None


class UnexplainedWarning(CountedWarning):
    """Some measurements fit the model far worse than those that it was trained on.

    Attributes:
        count: The number of such signals in the call.
    """


def warn_unexplained(count: int, signal_count: int) -> None:
    """Emit the `UnexplainedWarning` for `count` of the `signal_count` signals of a call."""
    message = (
        f"{count} of {signal_count} signals fit the model far worse than its training data; "
        "check that y was measured with its A, and is not much noisier"
    )
    emit_warning(UnexplainedWarning(message, count))


class Recovery(Model):
    """A model for which `model(y)` returns the signals behind measurements `y` of an operator.

    A subclass defines `get_config` and `recover`, and takes `A` as its first argument. The model
    keeps its own copy of the operator's tensors in the buffers `sensing_0`, `sensing_1`, ..., and
    saves them with its weights.

    It computes in float32, or in float64 after `double()`. `half()` and `bfloat16()` leave it in
    float32, and a complex `A` stays complex under every conversion.

    Args:
        A: The measurement operator: an array `[m, N]`, an `Operator`, or a SciPy or PyLops one.
        shape: The shape of one signal. Default: that of `A`.

    Attributes:
        residual_threshold: The 99th percentile of `compute_residual` on the validation signals.

    Raises:
        ValueError: If `A` is not finite.
    """

    method_kind = MethodKind.RECOVERY
    accepts_any_precision = True
    stored_names: ClassVar[Mapping[str, str]] = types.MappingProxyType(
        {"residual_threshold": "usual_misfit"}
    )
    export_parts = types.MappingProxyType({"whole": ("forward", "y", "x_hat")})
    learn_matrix = False

    signal_shape: tuple[int, ...]
    residual_threshold: Tensor
    _has_threshold = False
    # The number of unexplained signals, and of all signals, in the last captured call.
    captured_counts: tuple[Tensor, int] | None = None

    def __init__(self, A: object, shape: int | Sequence[int] | None = None) -> None:
        super().__init__()
        self.register_buffer("residual_threshold", torch.tensor(torch.inf))
        self._set_operator(as_operator(A, shape))

    @abc.abstractmethod
    def recover(self, y: Tensor) -> Tensor:
        """Recover a batch, without validation.

        Args:
            y: Measurements `[B, m]`, in the model's precision.

        Returns:
            Flat signals, `[B, N]`.
        """

    @property
    def A(self) -> Operator:
        """The operator, as the model's buffers currently define it."""
        return self._get_operator()

    @property
    def precision(self) -> torch.dtype:
        return self._get_tensor("residual_threshold").dtype

    @use_full_precision
    def forward(self, y: ArrayT) -> ArrayT:
        """Recover signals.

        Args:
            y: Measurements `[..., m]`: a tensor, or a NumPy or Dask array.

        Returns:
            Signals `[..., *signal_shape]`, of the array type and precision of `y`.

        Raises:
            ValueError: If `y` does not match `A`, or is on another device.

        Warns:
            UnexplainedWarning: In evaluation mode, if signals fit the model far worse than its
                validation signals did.
        """
        if (result := self._program_cache.repeat_call(self, _FORWARD_CALL, y)) is not None:
            return result  # type: ignore[no-any-return]
        if type(y) is not Tensor and is_dask(y):
            return map_chunks(self, y, self._count_input_axes(y.shape))  # type: ignore[no-any-return]
        if self.has_unused_autograd(y):
            with torch.no_grad():
                return Recovery.forward(self, y)
        tensor = as_floating(as_tensor(y, "y"))
        batch = self.measurements(tensor)
        x = self.recover(batch) if self.training or is_traced() else self._recover_and_check(batch)
        if tensor.dtype is not x.dtype:
            x = x.to(_to_complex(tensor.dtype) if x.is_complex() else tensor.real.dtype)
        if tensor.dim() != 2 or len(self.signal_shape) > 1 or len(self._measurement_shape) > 1:
            batch_shape = tensor.shape[: -self._count_input_axes(tensor.shape)]
            x = x.reshape(*batch_shape, *self._get_output_shape(batch))
        self._program_cache.record_call(_FORWARD_CALL, y, batch, x)
        return match_array_type(y, x)

    def check_captured_residuals(self) -> int:
        """Run the check that a call skips while it is captured in a CUDA graph.

        Call the model once before capturing it, and call this after a replay.

        Returns:
            The number of signals in the last replay that fit the model far worse than its
            validation signals did. If there are any, it also gives an `UnexplainedWarning`.
        """
        captured, signal_count = self.captured_counts or (0, 0)
        if count := int(captured):
            warn_unexplained(count, signal_count)
        return count

    def intervals(self, y: ArrayT, level: float = 0.95) -> Any:
        """Compute an interval for each entry of each signal, from the calibration of `fit`.

        Args:
            y: Measurements, `[..., m]`.
            level: The coverage probability.

        Returns:
            A `uq.Intervals`.

        Raises:
            ValueError: If the model has no calibration.
        """
        if self.calibration is None:
            raise ValueError(
                "the model has no calibration: train it with pycsx.fit on enough signals to hold "
                "some out, or use pycsx.uq.calibrate"
            )
        return self.calibration(y, level=level)

    @use_full_precision
    def measure(self, x: Tensor) -> Tensor:
        """Measure signals without noise.

        Args:
            x: Signals `[B, *signal_shape]`.

        Returns:
            Measurements `[B, m]`.
        """
        return self.A.apply(x.flatten(1))

    def measurements(self, y: Tensor) -> Tensor:
        """Validate measurements and convert them for `recover`.

        Args:
            y: Measurements, `[..., m]` or `[..., *A.output_shape]`.

        Returns:
            `y` as `[B, m]`, in the model's precision.

        Raises:
            ValueError: If `y` does not match `A`, or is on another device.
        """
        m, weights = self.operator_shape[0], self._get_tensor("residual_threshold")
        if y.shape[-1:] != (m,) and not self._has_measurement_shape(y.shape):
            raise ValueError(
                f"y must have shape (..., {m}) to match the model's A of shape "
                f"{self.operator_shape}, got {tuple(y.shape)}"
            )
        if not (y.is_cpu and weights.is_cpu) and y.device != weights.device:
            raise ValueError(f"y must be on the model's device ({weights.device}), got {y.device}")
        is_complex = self.has_complex_operator or y.is_complex()
        dtype = _to_complex(weights.dtype) if is_complex else weights.dtype
        y = y if y.dtype is dtype else y.to(dtype)
        return y if y.dim() == 2 and y.shape[1] == m else y.reshape(-1, m)

    def compute_residual(self, y: Tensor, x: Tensor) -> Tensor:
        """Score how poorly each recovered signal fits. The default is `|y - A x| / |y|`.

        Args:
            y: Measurements, `[B, m]`.
            x: The result of `recover(y)`.

        Returns:
            Scores `[B]` that do not depend on the scale of `y`.
        """
        norm = torch.linalg.vector_norm
        return norm(y - self.A.apply(x), dim=1) / norm(y, dim=1)  # type: ignore[no-any-return]

    def recover_with_residual(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Recover a batch and score its fit. Override this to compute both at once.

        Args:
            y: Measurements `[B, m]`.

        Returns:
            The results of `recover` and of `compute_residual`.
        """
        x = self.recover(y)
        return x, self.compute_residual(y.detach(), x.detach())

    @torch.no_grad()
    @use_full_precision
    def fit_residual_threshold(self, y: Tensor) -> None:
        """Set `residual_threshold`, as `fit` does after training.

        Args:
            y: Held-out measurements `[B, m]`.
        """
        chunks = self.measurements(y).split(1024)
        residuals = torch.cat([self.recover_with_residual(chunk)[1] for chunk in chunks])
        threshold = residuals.nanquantile(0.99).nan_to_num(torch.inf)
        self.residual_threshold.copy_(threshold.clamp_min(_MIN_RESIDUAL_THRESHOLD))

    def to_torch(self) -> nn.Module:
        """Return an independent copy, in evaluation mode, with `A` as a dense matrix.

        Raises:
            ValueError: If `A` has over 2^28 entries.
        """
        reference: Any = super().to_torch()
        if not self.has_matrix:
            self._check_dense_size(self.operator_shape[0])
            reference._set_operator(
                Matrix(self.A.to_dense(self.precision, self.device), self.signal_shape)
            )
        return reference  # type: ignore[no-any-return]

    def cast_training_signals(self, x: Tensor) -> Tensor:
        if x.is_complex() and self.has_real_signals:
            raise TypeError(f"x must be real, as the signals of A are, got {x.dtype}")
        return x.to(self.precision.to_complex() if x.is_complex() else self.precision)

    def create_input(self, x: Tensor) -> Tensor:
        return self.measure(x)

    def validate_training_measurements(self, y: Tensor | None) -> Tensor | None:
        if y is not None and self.learn_matrix:
            raise ValueError("y must be None for a model that learns its matrix; use snr_db")
        return None if y is None else self.measurements(y.detach().to(self.device))

    def get_fixed_tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.named_buffers() if name in self._operator_names}

    def get_calibration_operator(self) -> Operator | None:
        return self.A

    def prepare_fit(self, x: Tensor) -> None:
        super().prepare_fit(x)
        self.residual_threshold.fill_(torch.inf)
        self._has_threshold = False

    def describe(self) -> dict[str, Any]:
        return {"A": json.loads(self._operator_cache.config), **self.get_config()}

    @classmethod
    def from_description(cls, description: dict[str, Any], state: Mapping[str, Tensor]) -> Self:
        count = sum(name.removeprefix("sensing_").isdecimal() for name in state)
        sources = [state[f"sensing_{index}"] for index in range(count)]
        A = serialization.deserialize_operator(description["A"], sources)
        return super().from_description(description | {"A": A}, state)

    def _set_operator(self, A: Operator) -> None:
        sources: list[Tensor] = []
        description = serialization.serialize_operator(A, sources)
        self._operator_names = [f"sensing_{index}" for index in range(len(sources))]
        for name, source in zip(self._operator_names, sources, strict=True):
            if source.is_floating_point() or source.is_complex():
                dtype = self.precision
                source = source.to(dtype.to_complex() if source.is_complex() else dtype)
                if not source.isfinite().all():
                    raise ValueError(f"A must be finite in {dtype}, got NaN or infinity")
            self.register_buffer(name, source.detach().resolve_conj().contiguous().clone())
        self.has_matrix = description[0] == "matrix"
        self._matrix_view: Matrix | None = None
        self._operator_cache = CachedOperator(json.dumps(description))
        # These do not depend on the tensors' values, so calls can read them without a comparison.
        self.operator_shape, self.signal_shape = A.shape, A.signal_shape
        self._measurement_shape = A.output_shape
        self.has_complex_operator, self.has_real_signals = A.is_complex, A.real_signals

    def _get_operator(self) -> Operator:
        sources = self._get_operator_tensors()
        if torch.compiler.is_compiling():
            if self.has_matrix:
                return Matrix(sources[0], self.signal_shape)
            return _GraphOperator(self, sources)
        if not self.has_matrix:
            return self._operator_cache.get_state(sources)
        if self._matrix_view is not None and self._matrix_view.matrix is sources[0]:
            return self._matrix_view
        view = Matrix(sources[0], self.signal_shape)
        if not torch._C._are_functorch_transforms_active():
            self._matrix_view = view
        return view

    def _get_operator_tensors(self) -> list[Tensor]:
        return [self._get_tensor(name) for name in self._operator_names]

    def _has_measurement_shape(self, shape: tuple[int, ...]) -> bool:
        # The last axis goes first, so that a dynamic batch size is not compared with anything.
        expected = self._measurement_shape
        return shape[-1:] == expected[-1:] and shape[-len(expected) :] == expected

    def _count_input_axes(self, shape: tuple[int, ...]) -> int:
        return len(self._measurement_shape) if self._has_measurement_shape(shape) else 1

    def _get_output_shape(self, y: Tensor) -> tuple[int, ...]:
        return self.signal_shape

    def _check_dense_size(self, row_count: int) -> None:
        if row_count * self.operator_shape[1] > MAX_DENSE_ENTRIES:
            raise ValueError(
                f"{type(self).__name__} needs a dense matrix here, so A must have at most 2^28 "
                f"entries, got shape {self.operator_shape}; cut the signals into blocks"
            )

    def _check_fitted(self) -> None:
        fitted = self._get_tensor("fitted")
        message = "the model is not trained: call pycsx.fit(model, x) first"
        if torch.compiler.is_compiling():
            torch._assert_async(fitted, message)
        elif not (
            try_assume(fitted, id(fitted), fitted.all) or torch.func.debug_unwrap(fitted).all()
        ):
            raise ValueError(message)

    def _recover_and_check(self, y: Tensor) -> Tensor:
        if is_recorded(y):
            x, count = self._recover_and_count(y)
            self.captured_counts = None if isinstance(count, int) else (count, len(y))
            return x
        if supports_cpu_kernels(y):
            x, count = self._program_cache.run(self, "forward", y) or self._recover_and_count(y)
        else:
            x, count = self._recover_async(y)
        if count := int(count):
            warn_unexplained(count, len(y))
        return x

    def _recover_and_count(self, y: Tensor) -> tuple[Tensor, Tensor | int]:
        """Return the signals, and the number whose residual is too large."""
        threshold = self._get_tensor("residual_threshold")
        # A finite threshold is not read again: if it is later infinite, the count is 0.
        if not self._has_threshold:
            if try_assume(y, id(threshold), threshold.isinf) or not threshold.item() < torch.inf:
                return self.recover(y), 0
            self._has_threshold = True
        x, residuals = self.recover_with_residual(y)
        if residuals.shape[0] == 1 and supports_cpu_kernels(residuals):
            return x, int(residuals.item() > WARNING_FACTOR * threshold.item())
        return x, (residuals > WARNING_FACTOR * threshold).sum()

    def _recover_async(self, y: Tensor) -> tuple[Tensor, Tensor | int]:
        """Run `_recover_and_count` with one synchronization, unless the model has changed."""
        with collect_conditions() as conditions:
            x, count = self._recover_and_count(y)
        if not conditions:
            return x, count
        if isinstance(count, int):
            outcomes = torch.stack(list(conditions.values())).tolist()
        else:
            count, *outcomes = torch.stack([count, *conditions.values()]).tolist()
        return (x, count) if all(outcomes) else self._recover_and_count(y)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `to`, `double` and the like keep complex tensors complex, and at least float32."""

        def convert(tensor: Tensor) -> Tensor:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                return fn(tensor)
            target = fn(tensor.new_empty(0, dtype=tensor.dtype.to_real()))
            dtype = torch.promote_types(target.dtype.to_real(), torch.float32)
            if target.dtype is not dtype:
                return tensor.to(
                    target.device, dtype.to_complex() if tensor.is_complex() else dtype
                )
            if tensor.is_complex():
                return torch.view_as_complex(fn(torch.view_as_real(tensor)))
            return fn(tensor)

        return super()._apply(convert, recurse)  # type: ignore[no-any-return,no-untyped-call]


def _to_complex(dtype: torch.dtype) -> torch.dtype:
    """`dtype.to_complex()`, which torch.compile cannot trace."""
    return torch.promote_types(dtype, torch.complex64)


class _GraphOperator(Operator):
    """A model's operator in a compiled graph."""

    def __init__(self, model: Recovery, sources: list[Tensor]) -> None:
        super().__init__(model.operator_shape[0], model.signal_shape)
        self.output_shape = model._measurement_shape
        self.is_complex, self.real_signals = model.has_complex_operator, model.has_real_signals
        self._cache, self._sources = model._operator_cache, sources

    def apply(self, x: Tensor) -> Tensor:
        dtype = _to_complex(x.dtype) if self.is_complex else x.dtype
        template = x.new_empty(x.shape[0], self.shape[0], dtype=dtype)
        return self._cache.call_in_graph("apply", self._sources, [x], template)

    def apply_adjoint(self, y: Tensor) -> Tensor:
        dtype = _to_complex(y.dtype) if self.is_complex else y.dtype
        dtype = y.real.dtype if self.real_signals else dtype
        template = y.new_empty(y.shape[0], self.shape[1], dtype=dtype)
        return self._cache.call_in_graph("apply_adjoint", self._sources, [y], template)

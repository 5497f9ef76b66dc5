"""Applies a calibration to new measurements, and stores it.

The formulas of `interval_model` run in torch to fit a calibration, and on a GPU, where they can be
captured in a graph. On the CPU their 30 small ops would take longer than a model's recovery of one
signal, so csrc/intervals computes them in one pass. The tests compare it with the torch form.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import (
    Array,
    ArrayT,
    validate_probability,
)
from pycsx._core.precision import use_full_precision
from pycsx._core.snapshot import Snapshot
from pycsx._core.warn import emit_warning
from pycsx.models import Recovery
from pycsx.models.inference.program_cache import ProgramCache
from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.intervals import IntervalKernel, Prediction
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.program import Program, Vector, compute_real_matrix
from pycsx.sensing import Operator
from pycsx.uq.change_detection import SystemSnapshot
from pycsx.uq.conformal.identity import check_identity, compute_identity
from pycsx.uq.conformal.interval_kernel import create_interval_kernel
from pycsx.uq.conformal.interval_model import IntervalModel
from pycsx.uq.conformal.program_output import OutputReader
from pycsx.uq.conformal.recovery_method import (
    RecoverFunction,
    RecoveryMethod,
)
from pycsx.uq.conformal.residual_statistics import (
    ResidualStatistics,
    estimate_df_fraction,
    expand_to_real_parts,
    find_outliers,
)
from pycsx.uq.intervals import ErrorModel, Intervals, IntervalWarning
from pycsx.uq.measurements import as_batch

_MAX_FUSED_BATCH = 4  # for more signals, two matrix products are faster than the kernel's


class Calibration:
    """The result of `calibrate` or `Calibration.restore`. Call it to get `Intervals`.

    Args:
        method: The recovery function with its operator and basis.
        A: The operator as it was passed, which is checked for edits.
        level: The default coverage probability, which is also an attribute.
        is_complex: Whether the recovered signals are complex.
        activity_scale: The factors `[N]` that turn coefficients into degrees of freedom.
        inlier_bounds: The lower and upper bounds `[2, 3]` outside which a signal is flagged.
        models: The interval model of the "samples" and, with a basis, of the "coefficients".
    """

    def __init__(
        self,
        method: RecoveryMethod,
        A: object,
        level: float,
        is_complex: bool,
        activity_scale: Tensor,
        inlier_bounds: Tensor,
        models: dict[str, IntervalModel],
    ) -> None:
        self.level, self._method, self._is_complex = level, method, is_complex
        self._activity_scale, self._inlier_bounds = activity_scale, inlier_bounds
        self._models = models
        self._signal_count = len(models["samples"].distribution.max_scores)
        # Up to this fraction of new signals is flagged by chance, so it causes no warning.
        self._false_alarm_rate = min(0.5, max(0.03, 10 / self._signal_count))
        self._weights = Snapshot(method.get_weights())
        self._system = SystemSnapshot(A, method.system, skip_matrix=method.uses_model_operator)
        self._cast_tensors: dict[tuple[torch.dtype, torch.device], tuple[Tensor, ...]] = {}
        self._kernels: dict[torch.dtype, IntervalKernel] = {}
        self._programs = ProgramCache()  # which point into the kernels
        self._reader: tuple[object, OutputReader | None] = None, None  # with the call that it suits

    @use_full_precision
    @torch.no_grad()
    def __call__(self, y: ArrayT, level: float | None = None) -> Intervals[ArrayT]:
        """Recover signals and return their intervals.

        Args:
            y: Measurements `[..., m]` or `[..., *A.output_shape]`.
            level: The coverage probability. The default is that of the calibration.

        Returns:
            The intervals. An `IntervalWarning` is emitted if more signals are flagged than
            chance explains.

        Raises:
            ValueError: If `is_current()` is false, `y` has the wrong shape, or `level` needs more
                known signals.
            TypeError: If the recovered signals are complex and the known ones were real, or the
                reverse.
        """
        level = self.level if level is None else level
        batch, batch_shape = as_batch(y, self._method.system.sensing)
        options = level, batch_shape, isinstance(y, np.ndarray)
        if len(batch) <= _MAX_FUSED_BATCH and (intervals := self._run_program(batch, options)):
            return intervals
        self._check_current()
        self._models["samples"].distribution.quantile(level)  # raises before the recovery runs
        prediction, count = self.predict(batch)
        return self.create_intervals(prediction, int(count), *options)

    def is_current(self) -> bool:
        """Return whether the weights, `A` and the basis still have their calibrated values."""
        method = self._method
        method.update_operator()
        return self._weights.matches(method.get_weights()) and self._system.matches(method.system)

    @use_full_precision
    def state(self) -> dict[str, Tensor]:
        """Return copies of the tensors that `restore` needs. They serve every level.

        Raises:
            ValueError: If `is_current()` is false.
        """
        self._check_current()
        state = {
            "level": torch.tensor(self.level, dtype=torch.float64),
            "numpy": torch.tensor(self._method.takes_numpy),
            "complex": torch.tensor(self._is_complex),
            "activity": self._activity_scale,
            "fences": self._inlier_bounds,
        } | compute_identity(self._method)
        for prefix, model in self._models.items():
            state |= {f"{prefix}.{name}": tensor for name, tensor in model.get_state().items()}
        return {name: tensor.clone() for name, tensor in state.items()}

    @classmethod
    @use_full_precision
    def restore(
        cls,
        recover: RecoverFunction,
        A: object,
        state: Mapping[str, Tensor],
        basis: str | Operator | None = None,
        shape: int | Sequence[int] | None = None,
    ) -> Self:
        """Rebuild a calibration from the result of `state`.

        Args:
            recover: The argument of `calibrate`, with the same weights.
            A: The same operator.
            state: The stored tensors.
            basis: The same basis.
            shape: The same signal shape.

        Raises:
            ValueError: If `state` is malformed, or belongs to other weights, `A` or basis.
        """
        method = RecoveryMethod(recover, A, basis, shape)
        state = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
        entry_count, has_basis = method.system.operator.shape[1], method.system.basis is not None
        try:
            if ("coefficients.step" in state) != has_basis:
                raise ValueError("basis must be given if and only if it was calibrated with one")
            check_identity(method, state)
            activity_scale, bounds = state["activity"], state["fences"]
            if activity_scale.shape != (entry_count,) or not (activity_scale >= 0).all():
                raise ValueError(f"activity must be non-negative and of shape {(entry_count,)}")
            if bounds.shape != (2, 3) or not (bounds[0] <= bounds[1]).all():
                raise ValueError("fences must hold three lower and three upper bounds")
            signal_shape = method.system.sensing.signal_shape
            models = {
                prefix: IntervalModel.from_state(_select_prefix(state, f"{prefix}."), signal_shape)
                for prefix in (("samples", "coefficients") if has_basis else ("samples",))
            }
            level, is_complex = validate_probability(float(state["level"])), bool(state["complex"])
            method.takes_numpy = bool(state["numpy"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            reason = f"it has no tensor {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"state is not a calibration of this method: {reason}") from None
        return cls(method, A, level, is_complex, activity_scale, bounds, models)

    # The next four methods have no docstring, which keeps them out of the API reference. They also
    # serve `prepare`, whose copies of the model and of this object never change.

    def predict(self, batch: Tensor) -> tuple[Prediction, Tensor | int]:
        # Recovers a batch, and also returns the number of flagged signals.
        y, x = self._method.recover_batch(batch)
        if x.is_complex() != self._is_complex:
            expected, actual = ("complex", "real") if self._is_complex else ("real", "complex")
            raise TypeError(
                f"y must give {expected} signals, as in the calibration, got {actual} ones from "
                f"dtype {batch.dtype}"
            )
        if supports_cpu_kernels(x) and can_skip_dispatch(x, y):
            return self._predict_natively(y, x)
        return self._predict_in_torch(y, x)

    def validate_input(self, model: Recovery, y: Array) -> tuple[Tensor, tuple[int, ...]] | None:
        # Returns `y` as a batch, and its batch shape; or None if another method was calibrated.
        self._check_current()
        return as_batch(y, self._method.system.sensing) if self._method.model is model else None

    def add_program_steps(self, program: Program, x: Vector) -> Callable[..., OutputReader]:
        # Completes a program that computes `x`. The result takes an example of the program's
        # output, and the last three arguments of `create_intervals`.
        A, basis = self._method.system.sensing, self._method.system.basis
        dtype = self._get_signal_dtype(program.dtype)
        coefficients, matrix = x, compute_real_matrix(A.apply, A.shape[1], dtype)
        if basis is not None:
            analysis = compute_real_matrix(basis.apply_adjoint, A.shape[1], dtype)
            coefficients = program.add_product(analysis, x)
        kernel = self._get_kernel(dtype)
        program.set_output(kernel.add_step(program, x, coefficients, matrix))
        return functools.partial(self._create_reader, kernel)

    def create_intervals(
        self,
        prediction: Sequence[Tensor],
        flagged_count: int,
        level: float,
        batch_shape: tuple[int, ...],
        is_numpy: bool,
    ) -> Intervals[Any]:
        (x, _, center, scale, _, flagged), system = prediction, self._method.system
        if flagged_count and flagged_count > self._false_alarm_rate * len(flagged):
            message = (
                f"{flagged_count} of {len(flagged)} signals differ from the calibration's in "
                "noise, sparsity or scale, so their intervals may not cover; `flagged` identifies "
                "them"
            )
            emit_warning(IntervalWarning(message, flagged_count))
        get_coefficient_errors = None
        if (basis := system.basis) is not None:
            model = self._models["coefficients"]
            get_coefficient_errors = functools.partial(_predict_in_basis, model, basis, prediction)
        model, shape = self._models["samples"], system.sensing.signal_shape
        errors = ErrorModel(x, center, scale, model.get_profile(x), model.distribution)
        return Intervals(
            errors, level, flagged, batch_shape, shape, is_numpy, get_coefficient_errors
        )

    def __repr__(self) -> str:
        return f"Calibration(level={self.level}, signals={self._signal_count})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernels": {}, "_programs": ProgramCache(), "_reader": (None, None)}

    def _run_program(
        self, batch: Tensor, options: tuple[float, tuple[int, ...], bool]
    ) -> Intervals[Any] | None:
        """Compute everything in one native call, or return None if the model has no program.

        The program is built only from current weights, and compares them in every call.
        """
        method = self._method
        if (model := method.model) is None or not method.is_defined_by_model:
            return None

        def add_steps(program: Program, x: Vector) -> None:
            self._check_current()
            self.predict(batch)  # which raises if `batch` gives the wrong kind of signals
            self.add_program_steps(program, x)

        y = model.measurements(batch)
        if not (result := self._programs.run(model, "intervals", y, add_steps)):
            return None
        rows, count = result
        dtype = batch.dtype.to_real()
        rows = rows if rows.dtype is dtype else rows.to(dtype)
        key, (previous_key, reader) = (options, y.dtype, dtype), self._reader
        if reader is None or key != previous_key:
            kernel = self._get_kernel(self._get_signal_dtype(y.dtype))
            reader = self._create_reader(kernel, torch.zeros_like(rows), *options)
            self._reader = key, reader
        return reader(rows.numpy() if reader.is_numpy else rows, count)

    def _create_reader(
        self, kernel: IntervalKernel, example: Tensor, *options: Any
    ) -> OutputReader:
        return OutputReader(kernel, lambda *out: self.create_intervals(*out, *options), example)

    def _get_signal_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype.to_complex() if self._is_complex else dtype.to_real()

    def _get_kernel(self, dtype: torch.dtype) -> IntervalKernel:
        if dtype not in self._kernels:
            row_count = self._method.count_real_rows(dtype.is_complex)
            self._kernels[dtype] = create_interval_kernel(
                self._models["samples"], dtype, self._activity_scale, self._inlier_bounds, row_count
            )
        return self._kernels[dtype]

    def _predict_natively(self, y: Tensor, x: Tensor) -> tuple[Prediction, int]:
        method, kernel = self._method, self._get_kernel(x.dtype)
        matrix, coefficients = method.system.matrix, method.to_coefficients(x)
        is_real = matrix is not None and matrix.dtype is x.dtype is y.dtype and not y.is_complex()
        if is_real and len(y) <= _MAX_FUSED_BATCH:
            return kernel.run(y, x, coefficients, matrix)
        residual, gradient = method.compute_residual(y, x)
        return kernel.run(y.to(residual.dtype), x, coefficients, None, residual, gradient)

    def _predict_in_torch(self, y: Tensor, x: Tensor) -> tuple[Prediction, Tensor]:
        method = self._method
        statistics = method.compute_statistics(y, x)
        if (key := (x.dtype, x.device)) not in self._cast_tensors:
            bounds: Tensor = self._inlier_bounds.to(statistics.residual_norm)
            self._cast_tensors[key] = expand_to_real_parts(self._activity_scale, x), *bounds
        activity_scale, lower, upper = self._cast_tensors[key]
        coefficients, row_count = method.to_coefficients(x), method.count_real_rows(x.is_complex())
        df = estimate_df_fraction(coefficients, activity_scale, statistics.residual_norm, row_count)
        gradient = statistics.gradient  # `predict_errors` overwrites its own
        statistics = statistics._replace(df_fraction=df, gradient=gradient.clone())
        flagged = find_outliers(statistics.compute_features(), lower, upper)
        errors = self._models["samples"].predict_errors(statistics)
        columns = torch.cat(statistics[2:], dim=1)
        prediction = Prediction(x, gradient, errors.center, errors.scale, columns, flagged)
        return prediction, flagged.count_nonzero()

    def _check_current(self) -> None:
        if not self.is_current():
            raise ValueError(
                "the calibration is out of date: the weights, A or the basis have changed since it "
                "was made; calibrate again"
            )


def _select_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _predict_in_basis(
    model: IntervalModel, basis: Operator, prediction: Sequence[Tensor]
) -> ErrorModel:
    x, gradient, _, _, columns, _ = prediction
    statistics = ResidualStatistics(x, gradient, *columns[:, :3].split(1, dim=1))
    return model.predict_errors(statistics.to_basis(basis))

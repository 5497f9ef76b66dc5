"""Adapts a user's recovery function, model or solver for calibration."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pycsx._core.arguments import as_tensor
from pycsx.models import Prepared, Recovery
from pycsx.models.inference.program_cache import ProgramCache
from pycsx.sensing import Operator
from pycsx.solvers import Result
from pycsx.solvers.system import System
from pycsx.uq.conformal.residual_statistics import ResidualStatistics, compute_norms

# From a batch of measurements, as a tensor or a NumPy array, to signals or a `Result`.
type RecoverFunction = Callable[[Any], object]

RELATIVE_ROUNDING_ERROR = 64 * torch.finfo(torch.float32).eps


class RecoveryMethod:
    """A recovery function together with its operator and basis."""

    takes_numpy = False

    def __init__(
        self,
        recover: RecoverFunction,
        A: object,
        basis: str | Operator | None,
        shape: int | Sequence[int] | None,
    ) -> None:
        if not callable(recover):
            raise TypeError(f"recover must be callable, got {type(recover).__name__}")
        self.function = recover
        self.model = model = recover if isinstance(recover, Recovery) else None
        if model is not None or isinstance(recover, Prepared):
            basis = getattr(recover, "basis", None) if basis is None else basis
            shape = getattr(recover, "signal_shape", None) if shape is None else shape
        self.system = System(A, basis, shape)
        self.uses_model_operator = model is not None and self.system.sensing is model.A
        self._programs = ProgramCache()

    @property
    def is_defined_by_model(self) -> bool:
        """Whether the model's config and tensors determine the operator and the basis too."""
        system, basis = self.system, getattr(self.model, "basis", None)
        return self.uses_model_operator and system.sensing.is_builtin and system.basis is basis

    def get_weights(self) -> list[Tensor]:
        """Return the `state_dict` tensors of the networks that the function refers to."""
        return [tensor for module in _find_modules(self.function) for tensor in _get_state(module)]

    def update_operator(self) -> None:
        """Follow a model's `A`, which it rebuilds when it moves to another device or dtype."""
        if self.uses_model_operator and self.model and self.model.A is not self.system.sensing:
            self.system = System(self.model.A, self.system.basis, None)

    def recover_batch(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return `y` `[B, m]` and its estimate `[B, N]`, for `[B, m]` or `[B, *output_shape]`."""
        y, x = self.system.convert_measurements(batch.flatten(1)), self._recover(batch)
        dtype = y.dtype.to_complex() if x.is_complex() else y.dtype.to_real()
        return y, x if x.dtype is dtype and x.is_cpu and y.is_cpu else x.to(y.device, dtype)

    def compute_residual(self, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `r = y - A x`, and `A' r` as a contiguous tensor with the dtype of `x`."""
        A = self.system.sensing
        residual = y - A.apply(x)
        gradient = A.apply_adjoint(residual)
        if gradient.dtype is not x.dtype:  # the method, not A, decides whether signals are complex
            gradient = gradient.to(x.dtype) if x.is_complex() else gradient.real
        return residual, gradient.resolve_conj().contiguous()

    def compute_statistics(self, y: Tensor, x: Tensor) -> ResidualStatistics:
        """Summarize the result of `recover_batch`. The caller fills in `df_fraction`."""
        (residual, gradient), y_norm = self.compute_residual(y, x), compute_norms(y)
        residual_norm = compute_norms(residual).maximum(y_norm * RELATIVE_ROUNDING_ERROR)
        return ResidualStatistics(x, gradient, residual_norm, y_norm, y_norm)

    def to_coefficients(self, x: Tensor) -> Tensor:
        return x if (basis := self.system.basis) is None else basis.apply_adjoint(x)

    def count_real_rows(self, is_complex: bool) -> int:
        """Return the number of real values in the measurements of a real or complex signal."""
        A = self.system.sensing
        return A.shape[0] * (1 + (is_complex or A.is_complex))

    def _recover(self, y: Tensor) -> Tensor:
        """Return flat signals. Every network runs in evaluation mode."""
        roots = [module for module in _find_modules(self.function) if module.training]
        training_modules = [child for root in roots for child in root.modules() if child.training]
        for module in training_modules:
            module.training = False
        try:
            if self.model is not None:  # `flagged` replaces the model's own residual check
                y = self.model.measurements(y)
                native = self._programs.run(self.model, "forward", y)
                result: object = native[0] if native else self.model.recover(y)
            else:
                result = self.function(y.numpy(force=True) if self.takes_numpy else y)
        finally:
            for module in training_modules:
                module.training = True
        x = as_tensor(result.x if isinstance(result, Result) else result, "the result of recover")
        shape = self.system.sensing.signal_shape
        if x.shape != (y.shape[0], math.prod(shape)) and x.shape != (len(y), *shape):
            raise ValueError(
                f"recover must return signals of shape {(len(y), *shape)} for measurements of "
                f"shape {tuple(y.shape)}, got {tuple(x.shape)}"
            )
        return x if x.dim() == 2 else x.flatten(1)


def _find_modules(recover: object) -> list[nn.Module]:
    """Return the networks that a callable is, is a method of, or refers to by name."""
    if isinstance(recover, nn.Module):
        return [recover]
    values: list[object] = []
    if inspect.ismethod(recover):
        values = [recover.__self__]
    elif isinstance(recover, functools.partial):
        values = [*_find_modules(recover.func), *recover.args, *recover.keywords.values()]
    elif inspect.isfunction(recover):
        values = [cell.cell_contents for cell in recover.__closure__ or ()]
        values += map(recover.__globals__.get, recover.__code__.co_names)
        values += recover.__defaults__ or ()
    return [value for value in values if isinstance(value, nn.Module)]


def _get_state(module: nn.Module) -> list[Tensor]:
    """Return the tensors of `module.state_dict()`, in a tenth of its time."""
    tensors: list[Tensor] = [value for value in module._parameters.values() if value is not None]
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            tensors.append(buffer)
    for child in module._modules.values():
        tensors += [] if child is None else _get_state(child)
    return tensors

"""Decides when an ordinary call of a model runs a native program, and when to build one."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.library import can_skip_dispatch

if TYPE_CHECKING:
    from pycsx.models.base import Model
    from pycsx.models.inference.guarded import Extension, GuardedPrograms

# In signals: building the programs for new weights, and one for another image size.
_WEIGHTS_COST, _IMAGE_SIZE_COST = 256, 64
_MAX_CREDIT = 4 * _WEIGHTS_COST


class ProgramCache:
    """The programs for a model's current weights. A copy or a pickle of it is empty.

    Each signal earns one unit of credit, and each build has a cost. A loop that changes the weights
    or the image size before every call therefore runs the model's ordinary code almost always.
    """

    def __init__(self) -> None:
        self._programs: GuardedPrograms | None = None
        self._credit = _MAX_CREDIT

    def run(
        self, model: Model, method: str, batch: Tensor, extend: Extension | None = None
    ) -> tuple[Tensor, int] | None:
        """Run `method` of `model`, which is "forward", "encode" or "decode", on a valid batch.

        Under another `method` name, `extend` appends steps to a recovery, and selects the output.

        Returns:
            The flat results and the number of unexplained signals, or None to leave the call to
            `model`.
        """
        if not model.max_program_batch or model.training or model.is_fitting:
            return None
        # A compiler must not see the comparison, which would constrain a dynamic batch size.
        if not (can_run_program(batch) and 0 < batch.shape[0] <= model.max_program_batch):
            return None
        self._credit = min(self._credit + batch.shape[0], _MAX_CREDIT)
        programs = self._programs
        if programs is not None and programs.matches_structure(model):
            is_new_size = batch.dim() > 2 and not programs.is_compiled(method, batch)
            if is_new_size and not self._spend_credit(_IMAGE_SIZE_COST):
                return None
            result = programs.run(method, batch, extend)
            if not programs.is_stale:
                return result
        self._programs = None
        if not self._spend_credit(_WEIGHTS_COST):
            return None
        from pycsx.models.inference.guarded import GuardedPrograms  # which imports every model

        self._programs = programs = GuardedPrograms(model)
        return programs.run(method, batch, extend)

    def record_call(
        self, call: tuple[str, Hashable], values: object, batch: Tensor, result: Tensor
    ) -> None:
        """Let `repeat_call` skip validation, if this call only reshaped around a program.

        Args:
            call: The method's name, and its further arguments.
            values: The input as the user gave it.
            batch: The input as `run` got it.
            result: The final result.
        """
        if not is_dynamo_compiling() and (programs := self._programs) and can_run_program(batch):
            programs.record_call(call, values, batch, result)

    def repeat_call(self, model: Model, call: tuple[str, Hashable], values: object) -> Any:
        """Return the result of a recorded call on input of the same kind, or otherwise None."""
        if is_dynamo_compiling() or (programs := self._programs) is None:
            return None
        self._credit += 1
        return programs.repeat_call(model, call, values)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCache, ()

    def _spend_credit(self, cost: int) -> bool:
        if is_affordable := self._credit >= cost:
            self._credit -= cost
        return is_affordable


def can_run_program(x: Tensor) -> bool:
    """Return whether `x` is a plain CPU tensor that at most reverse-mode autograd records."""
    return supports_cpu_kernels(x) and can_skip_dispatch(x.detach() if x.requires_grad else x)

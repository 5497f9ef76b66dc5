"""Selects and builds the fastest way to run a model that never changes, for each kind of input."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pycsx._core.arguments import as_floating, as_tensor
from pycsx._core.precision import use_full_precision
from pycsx.models.base import Model
from pycsx.models.inference import compilers
from pycsx.models.inference.graph_call import capture_call
from pycsx.models.inference.native_call import NativeCall
from pycsx.models.recovery.base import Recovery, warn_unexplained
from pycsx.ops.backend import supports_cpu_kernels
from pycsx.ops.program import Program, ProgramSizeError

# Takes an input of one type, shape and dtype. Returns None to leave the call to the model.
type Runner = Callable[[Any], Any]

_MAX_CACHE_SIZE = 64
# On a larger batch, or with more weights, the overhead of an ordinary call is negligible.
_MAX_PROGRAM_BATCH, _MAX_BATCHED_WEIGHT_BYTES = 16, 1 << 24
# A graph keeps its activations allocated, and saves only the time of its launches.
_MAX_GRAPH_INPUT_SIZE = 1 << 16


class _CompiledMethod(NamedTuple):
    program: Program
    create_reader: Any  # for "intervals", the result of `Calibration.add_program_steps`


class Planner:
    """Builds runners. The model validates each new kind of input, on zeros.

    Args:
        model: A model in evaluation mode that nothing else refers to.

    Attributes:
        runners: The result of `plan` for the most recent keys.
    """

    def __init__(self, model: Model) -> None:
        self.runners: dict[Hashable, Runner] = {}
        self._model: Any = model
        self._has_compiler, self._lock = compilers.has_compiler(model), threading.Lock()
        self._compiled_methods: dict[Hashable, _CompiledMethod | None] = {}

    @use_full_precision
    def plan(self, key: Hashable, method: str, values: Any, arguments: tuple[Any, ...]) -> Runner:
        """Return the runner of `method(values, *arguments)`, and store it under `key`."""
        with self._lock, torch.inference_mode(False):
            if key not in self.runners:
                runner = self._create_runner(method, values, arguments)
                _insert_bounded(self.runners, key, runner or _defer_to_model)
            return self.runners[key]

    def _create_runner(self, method: str, values: Any, arguments: tuple[Any, ...]) -> Runner | None:
        model, is_array = self._model, not isinstance(values, Tensor)
        if is_array and values.dtype.kind not in "biufc":
            return None
        if method == "intervals" and not (isinstance(model, Recovery) and model.calibration):
            return None
        if not is_array and values.is_cuda:
            if not 0 < values.numel() <= _MAX_GRAPH_INPUT_SIZE:
                return None
            return self._create_graph_call(method, values.new_zeros(values.shape), arguments)
        # An image model's ordinary call runs a program too, with negligible overhead.
        if model.requires_images or not (self._has_compiler and supports_cpu_kernels(model.fitted)):
            return None
        size = compilers.count_input_values(model, method, values.shape)
        batch = math.prod(values.shape) // max(size, 1)
        if not 0 < batch <= min(_MAX_PROGRAM_BATCH, model.max_program_batch or math.inf):
            return None
        with torch.device("cpu"):
            zeros = torch.zeros(values.shape, dtype=as_tensor(values, "the input").dtype)
            call = self._create_native_call(method, zeros, arguments, batch, is_array)
        if call is None:
            return None
        return call.run_array if is_array else call.run_tensor

    def _create_native_call(
        self, method: str, zeros: Tensor, arguments: tuple[Any, ...], batch: int, is_array: bool
    ) -> NativeCall | None:
        model = self._model
        if method != "intervals":
            result = get_function(model, method)(zeros, *arguments)
        elif validated := model.calibration.validate_input(model, zeros):
            result = model.calibration.predict(validated[0])[0].estimate
        else:
            return None
        is_recovery = isinstance(model, Recovery)
        dtype = model.measurements(as_floating(zeros)).dtype if is_recovery else result.dtype
        input_shape = (zeros.numel() // batch,)
        signature = compilers.Signature(method, dtype, input_shape, result.numel() // batch)
        if signature not in self._compiled_methods:
            _insert_bounded(self._compiled_methods, signature, self._compile(signature))
        if (compiled := self._compiled_methods[signature]) is None:
            return None
        program, create_reader = compiled
        if batch > 1 and program.weight_bytes > _MAX_BATCHED_WEIGHT_BYTES:
            return None

        def finish_signals(signals: Any, count: int) -> Any:
            if count:
                warn_unexplained(count, batch)
            return signals

        if method != "intervals":
            return NativeCall(program, dtype, batch, result, finish_signals)
        rows = result.real.new_zeros(batch, program.output.size)
        reader = create_reader(rows, *arguments, validated[1], is_array)
        return NativeCall(program, dtype, batch, rows, reader)

    def _compile(self, signature: compilers.Signature) -> _CompiledMethod | None:
        program = compilers.create_program(signature)
        try:
            output = compilers.add_model_steps(program, self._model, signature)
            if signature.method == "intervals":
                create_reader = self._model.calibration.add_program_steps(program, output)
                return _CompiledMethod(program, create_reader)
        except ProgramSizeError:
            return None
        program.set_output(output)
        return _CompiledMethod(program, None)

    def _create_graph_call(
        self, method: str, zeros: Tensor, arguments: tuple[Any, ...]
    ) -> Runner | None:
        model = self._model
        if method == "intervals":
            if not (validated := model.calibration.validate_input(model, zeros)):
                return None
            calibration, (batch, batch_shape) = model.calibration, validated
            return capture_call(
                lambda y: calibration.predict(as_floating(y).view(batch.shape)),
                zeros,
                lambda outputs, count: calibration.create_intervals(
                    outputs, count, *arguments, batch_shape, False
                ),
            )
        function, is_recovery = get_function(model, method), isinstance(model, Recovery)
        if not isinstance(function(zeros, *arguments), Tensor):
            return None
        signal_count = 0

        def run_model(x: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            nonlocal signal_count
            result = function(x, *arguments)
            count, signal_count = (is_recovery and model.captured_counts) or (None, 0)
            return [result], count

        def finish_signals(outputs: list[Tensor], count: int) -> Tensor:
            if count:
                warn_unexplained(count, signal_count)
            return outputs[0]

        return capture_call(run_model, zeros, finish_signals)


def get_function(model: Model, method: str) -> Any:
    """Return the bound `method` of `model`. That of "forward" also runs the model's hooks."""
    return model if method == "forward" else getattr(model, method)


def _defer_to_model(values: object) -> None:
    """The runner of the inputs that have no faster path than the model's own."""


def _insert_bounded[T](cache: dict[Hashable, T], key: Hashable, value: T) -> None:
    """Add an entry. In a full cache it replaces the oldest."""
    if len(cache) >= _MAX_CACHE_SIZE:
        del cache[next(iter(cache))]
    cache[key] = value

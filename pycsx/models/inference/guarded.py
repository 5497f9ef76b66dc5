"""Native programs for a model that may change at any time."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pycsx._core.arguments import as_tensor
from pycsx.models.base import Model
from pycsx.models.inference import compilers
from pycsx.models.inference.program_cache import ProgramCache, can_run_program
from pycsx.models.layers.recomputation import RecomputedBackward
from pycsx.models.recovery.base import Recovery, warn_unexplained
from pycsx.models.recovery.derived_state import CachedFunction
from pycsx.ops import backend
from pycsx.ops.program import GUARD_FAILED, Program, ProgramSizeError, Vector

type Extension = Callable[[Program, Vector], object]

_MAX_PROGRAM_COUNT, _MAX_RECORDED_CALL_COUNT = 8, 64
_get_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class _CompiledMethod(NamedTuple):
    name: str
    program: Program
    input_shape: tuple[int, ...]  # of one signal
    output_size: int
    output_dtype: torch.dtype
    tensor_indices: list[int]  # of the tensors that the result depends on


class GuardedPrograms:
    """Programs that are compiled from a private copy of a model, and compare it with the model.

    `matches_structure` detects a replaced attribute or tensor. The program compares the tensors'
    values, on another thread while it runs, so that edits through `.data` or NumPy count too.

    Args:
        model: A model in evaluation mode. If it has no compiler, `run` always returns None.

    Attributes:
        is_stale: Whether a call has found that the values differ.
    """

    def __init__(self, model: Model) -> None:
        self.is_stale = False
        self._methods: dict[Hashable, _CompiledMethod | None] = {}
        # For each kind of input, the program, the number of signals and the result's shape.
        self._calls: dict[Hashable, tuple[_CompiledMethod, int, tuple[int, ...]]] = {}
        modules = list(model.modules())
        names = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
        self._dicts = [*map(vars, modules[1:]), *(vars(m)[name] for m in modules for name in names)]
        self._snapshot = backend.cpu.kernels.DictSnapshot(dicts := [vars(model), *self._dicts])
        # A reference to the cache, or to the model's own dictionary, would be a cycle.
        self._referenced = [v for d in dicts for v in d.values() if not isinstance(v, ProgramCache)]
        self._tensors: list[Tensor] = []
        self._copy: Model | None = None
        tensors = list({id(t): t for t in (*model.parameters(), *model.buffers())}.values())
        if compilers.has_compiler(model) and _can_guard(tensors, model.max_guarded_bytes):
            with torch.inference_mode(False):
                copies = {id(tensor): tensor.detach().clone() for tensor in tensors}
            self._tensors, self._copies = tensors, list(copies.values())
            self._copy = _replace_tensors(model, copies)
            for name, value in vars(self._copy).items():
                if isinstance(value, CachedFunction):  # each holds the state of one set of tensors
                    vars(self._copy)[name] = copy.copy(value)
        # After an assignment to `.data`, these keep other tensors from taking the old addresses.
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._layouts = _get_layouts(self._tensors)

    def matches_structure(self, model: Model) -> bool:
        """Return whether `model` has the same attributes, and its tensors the same memory."""
        return (
            not self.is_stale
            and self._snapshot.matches([vars(model), *self._dicts])
            and _get_layouts(self._tensors) == self._layouts
        )

    def is_compiled(self, method: str, batch: Tensor) -> bool:
        """Return whether `run` has nothing to build for this input."""
        return self._copy is None or _get_method_key(method, batch) in self._methods

    def run(
        self, method: str, batch: Tensor, extend: Extension | None = None
    ) -> tuple[Tensor, int] | None:
        """Return flat results and the number of unexplained signals. Needs `matches_structure`.

        The result is None if there is no program, the input is not finite, or `is_stale`.
        """
        if (model := self._copy) is None:
            return None
        if (key := _get_method_key(method, batch)) in (methods := self._methods):
            compiled = methods[key]
        else:
            if len(self._methods) >= _MAX_PROGRAM_COUNT:
                self._methods, self._calls = {}, {}
            compiled = self._methods[key] = self._compile(model, method, batch, extend)
        if compiled is None:
            return None
        return self._run_tensor(compiled, batch, len(batch), (len(batch), compiled.output_size))

    def record_call(
        self, call: tuple[str, Hashable], values: Any, batch: Tensor, result: Tensor
    ) -> None:
        """See `ProgramCache.record_call`."""
        compiled, model = self._methods.get(_get_method_key(call[0], batch)), self._copy
        if (
            compiled
            and model
            and type(values) in (np.ndarray, Tensor)
            and as_tensor(values, "values").dtype is batch.dtype is result.dtype
            and (isinstance(values, Tensor) or values.dtype.isnative)
            and compiled.output_dtype is result.dtype
            and 0 < len(batch) <= model.max_program_batch
            and result.numel() == len(batch) * compiled.output_size
        ):
            if len(self._calls) >= _MAX_RECORDED_CALL_COUNT:
                self._calls = {}
            key = call, values.shape, values.dtype, backend.cpu
            self._calls[key] = compiled, len(batch), tuple(result.shape)

    def repeat_call(self, model: Model, call: tuple[str, Hashable], values: Any) -> Any:
        """See `ProgramCache.repeat_call`."""
        is_array = type(values) is np.ndarray
        if not (is_array or (type(values) is Tensor and can_run_program(values))):
            return None
        entry = self._calls.get((call, values.shape, values.dtype, backend.cpu))
        if entry is None or not self.matches_structure(model):
            return None
        result = (self._run_array if is_array else self._run_tensor)(entry[0], values, *entry[1:])
        if result and result[1]:
            warn_unexplained(result[1], entry[1])
        return result and result[0]

    def _run_array(
        self, compiled: _CompiledMethod, values: Any, signal_count: int, shape: tuple[int, ...]
    ) -> tuple[Any, int] | None:
        x = values if (flags := values.flags).c_contiguous and flags.aligned else values.copy()
        out, get_address = np.empty(shape, x.dtype), backend.cpu.kernels.get_buffer_address
        count = compiled.program.run(get_address(x), get_address(out), signal_count)
        self.is_stale |= count == GUARD_FAILED
        return None if count < 0 else (out, count)

    def _run_tensor(
        self, compiled: _CompiledMethod, values: Any, signal_count: int, shape: tuple[int, ...]
    ) -> tuple[Any, int] | None:
        # Checkpointing repeats a call, and requires it to save the same tensors.
        if (is_recording := torch.is_grad_enabled()) and _get_saved_tensor_hooks(False):
            return None
        x = backend.make_contiguous(values)
        out = x.new_empty(shape, dtype=compiled.output_dtype)
        if (count := compiled.program.run(x.data_ptr(), out.data_ptr(), signal_count)) < 0:
            self.is_stale |= count == GUARD_FAILED
            return None
        if not is_recording:
            return out, count
        indices = [i for i in compiled.tensor_indices if self._tensors[i].requires_grad]
        if indices or values.requires_grad:
            out = RecomputedBackward.apply(
                lambda *_, outputs=[out]: (outputs.pop(),),  # the graph must not keep its output
                functools.partial(self._run_in_torch, compiled, indices, shape),
                values.clone(),  # which may be an inference tensor, or be overwritten later
                *[self._tensors[index] for index in indices],
            )[0]
        return out, count

    def _compile(
        self, model: Model, method: str, batch: Tensor, extend: Extension | None
    ) -> _CompiledMethod | None:
        shape, dtype = tuple(batch.shape[1:]), batch.dtype
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            if len(shape) == 1:  # the model raises here if it cannot take this dtype
                dtype = _run_method(model, method, torch.zeros(1, *shape, dtype=dtype)).dtype
            signature = compilers.Signature(method, batch.dtype, shape)
            program = compilers.create_program(signature)
            try:
                program.set_output(compilers.add_model_steps(program, model, signature))
                if extend is not None:
                    extend(program, program.output)
                    dtype = program.dtype
            except ProgramSizeError:
                return None
        unused = set(map(id, compilers.list_unused_tensors(model, method)))
        indices = [index for index, t in enumerate(self._copies) if id(t) not in unused]
        for index in indices:
            program.add_guard(self._aliases[index], self._copies[index])
        size = program.output.size // (1 + dtype.is_complex)
        return _CompiledMethod(method, program, shape, size, dtype, indices)

    def _run_in_torch(
        self,
        compiled: _CompiledMethod,
        indices: list[int],
        shape: tuple[int, ...],
        values: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        assert self._copy is not None
        keys = (id(self._copies[index]) for index in indices)
        model = _replace_tensors(self._copy, dict(zip(keys, tensors, strict=True)))
        batch = values.reshape(-1, *compiled.input_shape)
        return _run_method(model, compiled.name, batch).reshape(shape)


def _get_method_key(method: str, batch: Tensor) -> Hashable:
    return method, batch.dtype, batch.shape[1:], backend.cpu


def _run_method(model: Any, method: str, batch: Tensor) -> Tensor:
    """Run the ordinary code that a program replaces."""
    if isinstance(model, Recovery):
        return model.recover(batch)
    return model.run_method(method, batch)  # type: ignore[no-any-return]


def _can_guard(tensors: list[Tensor], max_bytes: int) -> bool:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) <= max_bytes and all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and backend.make_contiguous(tensor) is tensor
        for tensor in tensors
    )


def _get_layouts(tensors: list[Tensor]) -> list[object]:
    return [
        *map(Tensor.data_ptr, tensors),
        *map(Tensor.numel, tensors),
        *map(Tensor.stride, tensors),
    ]


def _replace_tensors[M: nn.Module](module: M, replacements: Mapping[int, Tensor]) -> M:
    """Return a shallow copy of `module`, with the tensors that `replacements` lists by `id`."""
    clone = copy.copy(module)
    state = vars(clone)
    state.pop("_program_cache", None)
    for name in ("_parameters", "_buffers"):
        state[name] = {key: replacements.get(id(t), t) for key, t in state[name].items()}
    state["_modules"] = {
        key: _replace_tensors(child, replacements)
        for key, child in state["_modules"].items()
        if child is not None
    }
    return clone

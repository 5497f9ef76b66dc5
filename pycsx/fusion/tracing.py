"""Traces a module's `forward` with `torch.fx`, and records the Python state that it reads.

A graph replays one execution, so it is valid only while that state is unchanged. `forward` runs on
placeholders for `self` and its globals: each read of an immutable value becomes a guard, and any
other access, such as an assignment, aborts the trace before it has an effect.
"""

import builtins
import functools
import operator
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

# A sequence of attribute names that starts at "self" or at a global variable.
type AttributePath = tuple[str, ...]
type Guards = dict[AttributePath, object]

_MISSING = object()
_IMMUTABLE_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device)
_PURE_BUILTINS = (enumerate, len, range, reversed, zip)
_TRACEABLE_PACKAGES = ("torch", "math")
_TRACEABLE_TENSOR_PROPERTIES = ("shape", "ndim", "device", "T", "mT")


def trace_forward(
    module: nn.Module, function: FunctionType, input_count: int
) -> tuple[fx.Graph | None, Guards]:
    """Trace `function(module, *tensors)`. Return the graph, or None, and the result's guards."""
    tracer, defaults = _Tracer(module, function), function.__defaults__ or ()
    # A graph has no closure variables and no exception handlers.
    if function.__closure__ or function.__code__.co_exceptiontable or not _is_immutable(defaults):
        return None, {}
    namespace = _Globals(tracer)
    isolated = FunctionType(function.__code__, namespace, argdefs=defaults)
    inputs = [tracer.create_proxy("placeholder", f"x{i}", (), {}) for i in range(input_count)]
    try:
        output = isolated(_Placeholder(tracer, ("self",)), *inputs)
        tracer.graph.output(tracer.create_arg(output))
    except Exception:  # user code can fail on proxies in any way
        return None, tracer.guards
    assigns_globals = len(namespace) > 1
    return None if assigns_globals else tracer.graph, tracer.guards


def check_guards(guards: Guards, module: nn.Module, function: FunctionType) -> bool:
    """Return whether `function` would read the same state now as when it was traced."""
    for path, expected in guards.items():
        if _make_guard(_resolve_path(path, module, function)) != expected:
            return False
    return True


def _resolve_path(path: AttributePath, module: nn.Module, function: FunctionType) -> Any:
    value: Any = module if path[0] == "self" else function.__globals__.get(path[0], _MISSING)
    for name in path[1:]:
        is_child = isinstance(value, nn.Module) and name in value._modules  # faster than getattr
        value = value._modules[name] if is_child else getattr(value, name, _MISSING)
    return value


def _make_guard(value: object) -> object:
    """Return the part of `value` that a graph depends on."""
    if isinstance(value, nn.Module):
        return type(value), list(value._modules)
    if isinstance(value, ModuleType) or callable(value) or _is_immutable(value):
        return type(value), value
    return Tensor if isinstance(value, Tensor) else type(value)


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in _IMMUTABLE_TYPES


def _abort_trace(*_: object) -> NoReturn:
    raise fx.proxy.TraceError("a graph cannot replay this operation")


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, module: nn.Module, function: FunctionType) -> None:
        super().__init__(fx.Graph())
        self.resolve_path = functools.partial(_resolve_path, module=module, function=function)
        self.guards: Guards = {}
        self.called_paths: set[AttributePath] = set()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _TensorProxy(node, self)

    def read_path(self, path: AttributePath) -> Any:
        """Guard the value at `path`, and return what `forward` gets in its place."""
        value = self.resolve_path(path)
        # The functions and submodules of torch are taken as constant: each guard costs time.
        if path[0] == "self" or len(path) == 1 or _is_immutable(value):
            self.guards[path] = _make_guard(value)
        if _is_immutable(value):
            # A child may have changed its own attributes, or a global, since the guards ran.
            if any(len(path) == 1 or path[: len(called)] == called for called in self.called_paths):
                _abort_trace()
            return value
        if path[0] == "self":
            if isinstance(value, Tensor):
                return self.create_proxy("get_attr", ".".join(path[1:]), (), {})
            return _Placeholder(self, path) if isinstance(value, nn.Module) else _abort_trace()
        origin = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", None)
        if isinstance(value, nn.Module) or str(origin).split(".")[0] not in _TRACEABLE_PACKAGES:
            _abort_trace()
        return _Placeholder(self, path)


class _Globals(dict[str, Any]):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__(__builtins__={})  # without `__import__`
        self.tracer = tracer

    def __missing__(self, name: str) -> Any:
        builtin = getattr(builtins, name, None)
        if builtin in _PURE_BUILTINS and self.tracer.resolve_path((name,)) is _MISSING:
            return builtin
        return self.tracer.read_path((name,))


class _Placeholder:
    """Replaces `self`, a child module, or a Python module or function from torch."""

    __setattr__ = __delattr__ = __eq__ = __repr__ = _abort_trace

    def __init__(self, tracer: _Tracer, path: AttributePath) -> None:
        object.__setattr__(self, "state", (tracer, path))

    def __getattribute__(self, name: str) -> Any:
        tracer, path = _get_state(self)
        if isinstance(getattr(type(tracer.resolve_path(path)), name, None), property):
            _abort_trace()  # a guard would run its code
        return tracer.read_path((*path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        tracer, path = _get_state(self)
        if path[0] == "self":
            if any(type(value) in (list, dict) for value in (*args, *kwargs.values())):
                _abort_trace()  # the child could modify it
            tracer.called_paths.add(path)
            return tracer.create_proxy("call_module", ".".join(path[1:]), args, kwargs)
        return tracer.create_proxy("call_function", tracer.resolve_path(path), args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        tracer, path = _get_state(self)
        container = tracer.resolve_path(path)
        if not isinstance(container, (nn.ModuleList, nn.Sequential)):
            _abort_trace()
        tracer.read_path(path)
        return iter([tracer.read_path((*path, name)) for name in container._modules])

    def __len__(self) -> int:
        return len([*iter(self)])

    def __getitem__(self, index: int | slice) -> Any:
        return [*iter(self)][index]


def _get_state(placeholder: _Placeholder) -> tuple[_Tracer, AttributePath]:
    return object.__getattribute__(placeholder, "state")  # type: ignore[no-any-return]


def _make_recording_method(function: Callable[..., Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


class _TensorProxy(fx.Proxy):
    """A proxy that keeps in-place operators in place, and whose attributes cannot be assigned."""

    def __getattr__(self, name: str) -> Any:
        # A property such as `dtype` or `grad` may be tested by `is`, which no proxy can record.
        if name in _TRACEABLE_TENSOR_PROPERTIES or callable(getattr(Tensor, name, None)):
            return super().__getattr__(name)
        raise AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("node", "tracer"):
            _abort_trace()
        super().__setattr__(name, value)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(_TensorProxy, f"__i{_name}__", _make_recording_method(getattr(operator, f"i{_name}")))

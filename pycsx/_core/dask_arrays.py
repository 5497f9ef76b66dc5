"""Lazy evaluation on Dask arrays. Dask is imported only after a caller has passed such an array."""

import dataclasses
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def is_dask(value: object) -> bool:
    return hasattr(value, "__dask_graph__")


def map_chunks(function: Callable[..., Any], y: Any, axes: int = 1, **by_signal: Any) -> Any:
    """Apply a solver or a model to each chunk of a Dask array, lazily.

    `function` is first called on one zero signal, so that bad arguments raise at once. It is sent
    to each worker once, with the matrix or weights that it holds.

    Args:
        function: Maps a NumPy batch to an array, or to a dataclass of arrays such as `Result`.
        y: Dask array of signals. Chunks that split a signal are merged.
        axes: Number of trailing axes of `y` that one signal occupies.
        **by_signal: Keyword arguments of `function` that have one value per signal.

    Returns:
        What `function` returns, with each array replaced by a lazy Dask array.

    Raises:
        TypeError: If `y` is not a Dask array, or `function` returns another type.
        ValueError: If the shape of `y` is unknown, or `axes` or `by_signal` do not fit it.
    """
    da = importlib.import_module("dask.array")  # as Any, since it has few annotations

    if not isinstance(y, da.Array):
        raise TypeError(f"y must be a Dask array, got {type(y).__name__}")
    if np.isnan(y.shape).any():
        raise ValueError(f"y must have a known shape, got {y.shape}; call y.compute_chunk_sizes()")
    if not 1 <= axes <= y.ndim:
        raise ValueError(f"axes must be from 1 to {y.ndim} for y of shape {y.shape}, got {axes}")
    batch_axes = tuple(range(y.ndim - axes))
    if any(len(sizes) > 1 for sizes in y.chunks[len(batch_axes) :]):
        y = y.rechunk(("auto",) * len(batch_axes) + (-1,) * axes)
    per_signal_arrays = {name: da.asarray(value) for name, value in by_signal.items()}
    for name, value in per_signal_arrays.items():
        if value.shape != y.shape[: len(batch_axes)]:
            raise ValueError(
                f"{name} must have shape {y.shape[: len(batch_axes)]}, one for each signal, "
                f"got {value.shape}"
            )

    single_batch_shape = (1,) * len(batch_axes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sample = _run_chunk(
            function,
            tuple(per_signal_arrays),
            np.zeros(single_batch_shape + y.shape[len(batch_axes) :], y.dtype),
            *(np.ones(single_batch_shape, value.dtype) for value in per_signal_arrays.values()),
        )
    # As a task of its own, the function is not copied into every chunk's task.
    task = importlib.import_module("dask").delayed(function, traverse=False)
    arguments = [task, None, tuple(per_signal_arrays), None]
    arguments += [y, tuple(range(y.ndim))]
    for value in per_signal_arrays.values():
        arguments += [value.rechunk(y.chunks[: len(batch_axes)]), batch_axes]
    results = da.blockwise(
        _run_chunk,
        batch_axes,
        *arguments,
        concatenate=True,
        meta=np.empty((0,) * len(batch_axes), object),
    )

    def make_lazy(value: Any, path: tuple[str, ...]) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value))
            return dataclasses.replace(
                value, **{name: make_lazy(getattr(value, name), (*path, name)) for name in names}
            )
        if (
            not isinstance(value, np.ndarray)
            or value.shape[: len(batch_axes)] != single_batch_shape
        ):
            if not path:
                raise TypeError(
                    "function must return a NumPy array with the batch axes of y first, or a "
                    f"dataclass of them, got {type(value).__name__} {getattr(value, 'shape', '')}"
                )
            return value
        return da.blockwise(
            functools.partial(functools.reduce, getattr, path),
            tuple(range(value.ndim)),
            results,
            batch_axes,
            new_axes=dict(list(enumerate(value.shape))[len(batch_axes) :]),
            meta=np.empty((0,) * value.ndim, value.dtype),
        )

    return make_lazy(sample, ())


def _run_chunk(function: Callable[..., Any], names: tuple[str, ...], y: Any, *values: Any) -> Any:
    _set_worker_thread_count()
    with torch.no_grad():
        return function(y, **dict(zip(names, values, strict=True)))


def _set_worker_thread_count() -> None:
    """Give a distributed worker the threads that `OMP_NUM_THREADS` asks for.

    Dask starts its workers with `MKL_NUM_THREADS=1`, which torch prefers to `OMP_NUM_THREADS`.
    """
    requested, worker = os.environ.get("OMP_NUM_THREADS", ""), sys.modules.get("distributed.worker")
    is_worker_thread = worker is not None and hasattr(worker.thread_state, "execution_state")
    if is_worker_thread and requested.isdecimal() and os.environ.get("MKL_NUM_THREADS") == "1":
        torch.set_num_threads(max(1, int(requested)))

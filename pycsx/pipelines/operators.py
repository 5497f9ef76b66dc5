"""Measurement operators, built from files.

`pycsx.sensing` and torch load on first use, so that a job with a dense matrix may need neither.
"""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

import pycsx
from pycsx import io
from pycsx._core.arguments import ArrayT, Device, NumPyArray, as_tensor
from pycsx.pipelines.arguments import count_non_finite, prefix_errors_with_path

type Shape = tuple[int, ...]
_MAX_DENSE_ENTRIES = 1 << 25  # up to this size a sparse matrix is faster when made dense


@dataclasses.dataclass(frozen=True, kw_only=True)
class OperatorSpec:
    """The source of a measurement operator: `matrix`, `model`, or `transform` with `mask`.

    Attributes:
        matrix: A file with a dense or sparse `[m, N]` matrix, or a stack of patterns.
        transform: "dct", "fourier" or "hadamard".
        mask: A file with 0 or 1 for each coefficient of `transform`, frequency 0 first.
        model: A model file that holds its operator.
        shape: The shape of one signal, such as `(64, 64)`.
        order: How every flat per-pixel array lists an image: by rows ("C") or by columns ("F").
    """

    matrix: Path | None = None
    transform: str | None = None
    mask: Path | None = None
    model: Path | None = None
    shape: Shape | None = None
    order: str = "C"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CameraSpec:
    """The settings of a single-pixel camera.

    Attributes:
        hadamard: How Hadamard patterns were shown: "signed", "binary" or "pairs".
        ordering: How their rows are numbered, as for `imaging.hadamard_camera`.
        indices: A file with the rows that were shown, in order. Default: the first ones.
        first_index: Whether `indices` count from 0 or from 1.
        dark: The detector's offset. Default: an unknown offset is projected out.
    """

    hadamard: str | None = None
    ordering: str | None = None
    indices: Path | None = None
    first_index: int | None = None
    dark: float | None = None


class ArrayOperator:
    """An operator on `device` that is applied to NumPy arrays.

    Attributes:
        shape: `(m, N)`.
        signal_shape: The shape of one signal.
        matrix: The values of a `DenseOperator`, and otherwise None.
    """

    matrix: NumPyArray | None = None

    def __init__(self, operator: pycsx.sensing.Operator, device: Device) -> None:
        self.operator, self.device = operator, device
        self.shape, self.signal_shape = operator.shape, operator.signal_shape

    def apply(self, x: NumPyArray) -> NumPyArray:
        """Return the measurements `[B, m]` of signals `[B, N]`, in their precision."""
        return self.operator.apply(as_tensor(x, "signals").to(self.device)).numpy(force=True)


class DenseOperator(ArrayOperator):
    """A matrix on the CPU, which imports torch only if `operator` is read."""

    matrix: NumPyArray

    def __init__(self, matrix: NumPyArray) -> None:
        self.matrix, self.device = matrix, "cpu"
        self.shape, self.signal_shape = matrix.shape, matrix.shape[1:]

    @functools.cached_property
    def operator(self) -> pycsx.sensing.Operator:  # type: ignore[override]
        return pycsx.sensing.Matrix(self.matrix)

    @np.errstate(all="ignore")  # the pipelines count the signals that are not finite
    def apply(self, x: NumPyArray) -> NumPyArray:
        dtype = np.result_type(x, 1j if self.matrix.dtype.kind == "c" else 1)
        return np.asarray(x @ self.matrix.astype(dtype, copy=False).T)


def make_array_operator(
    data: io.Data, shape: Shape | None, order: str, device: Device
) -> ArrayOperator:
    """As `make_matrix_operator`, for NumPy arrays."""
    is_flat = data.ndim == 2 and data.size > 0 and shape in (None, data.shape[1:])
    if is_flat and str(device) == "cpu" and not _is_large_and_sparse(data):
        return DenseOperator(_read_finite_matrix(data))
    return ArrayOperator(make_matrix_operator(data, shape, order, device), device)


def make_matrix_operator(
    data: io.Data, shape: Shape | None, order: str, device: Device
) -> pycsx.sensing.Operator:
    """Return the operator of a matrix or pattern stack, with pixels in row-major order."""
    with prefix_errors_with_path(data.source):
        if _is_large_and_sparse(data):
            if shape is not None and math.prod(shape) != data.shape[1]:
                raise ValueError(f"a matrix of shape {data.shape} does not fit `shape` {shape}")
            columns = data.sparse[:, _compute_pixel_indices(shape or data.shape[1:], order)]
            return pycsx.sensing.as_operator(columns.astype(_select_dtype(data)), shape)
        matrix = as_tensor(_read_finite_matrix(data), "matrix").to(device)
        if data.ndim == 3 or len(shape or ()) == 2:
            from pycsx.imaging.layouts import as_pattern_matrix

            matrix, shape = as_pattern_matrix(matrix, shape, order)
        return pycsx.sensing.as_operator(matrix, shape)


def read_mask(path: Path, shape: Shape | None, order: str) -> NumPyArray:
    """Return a boolean array of the signal's shape."""
    mask = io.read(path).values
    shape = shape or mask.squeeze().shape
    if shape != mask.squeeze().shape and not (mask.size == math.prod(shape) == max(mask.shape)):
        raise ValueError(f"{path}: a mask of shape {mask.shape} does not fit `shape` {shape}")
    if len(levels := np.unique(mask[mask != 0])) != 1 or levels[0] not in (1, 255):
        raise ValueError(f"{path}: expected a mask of 0 and 1, got {len(levels)} values besides 0")
    return mask.squeeze().reshape(shape, order="F" if order == "F" else "C").astype(bool)


def make_subsampled_operator(
    transform: str, mask: NumPyArray, order: str, real: bool = False
) -> pycsx.sensing.Operator:
    """Return `transform(x)[mask]`. Order "F" lists the measurements as MATLAB's `X(mask)` does."""
    A: pycsx.sensing.Operator
    if transform == "fourier":
        A = pycsx.sensing.Fourier(mask, real)
    elif transform in ("dct", "hadamard"):
        A = (pycsx.sensing.DCT if transform == "dct" else pycsx.sensing.Hadamard)(mask)
    else:
        raise ValueError(f"`transform` must be dct, fourier or hadamard, got {transform!r}")
    if order == "C":
        return A
    from pycsx.sensing.cameras import Permutation

    indices = np.argsort(_compute_pixel_indices(mask.shape, order)[mask.ravel()])
    return Permutation(as_tensor(indices, "indices")) @ A


def load_recovery_model(path: Path, shape: Shape | None, device: Device) -> pycsx.models.Recovery:
    model = pycsx.load(path, device)
    if not isinstance(model, pycsx.models.Recovery):
        raise ValueError(
            f"{path}: expected a model with a matrix, such as LISTA, got a {type(model).__name__}; "
            "use encode and decode for a codec"
        )
    if shape is not None and math.prod(shape) != model.A.shape[1]:
        raise ValueError(
            f"{path}: its matrix of shape {model.A.shape} does not fit `shape` {shape}"
        )
    return model


def unflatten_images(x: ArrayT, shape: Shape, order: str) -> ArrayT:
    """Reshape `[..., N]`, flattened in `order`, to `[..., *shape]`."""
    if order == "F" and len(shape) == 2:
        return x.reshape(*x.shape[:-1], *shape[::-1]).mT
    return x.reshape(*x.shape[:-1], *shape)


def _is_large_and_sparse(data: io.Data) -> bool:
    return data.sparse is not None and data.size > _MAX_DENSE_ENTRIES


def _select_dtype(data: io.Data) -> np.dtype[Any]:
    """float32 represents small integers exactly, in half the memory of NumPy's default."""
    return np.result_type(data.dtype, np.float32)


def _read_finite_matrix(data: io.Data) -> NumPyArray:
    values = data.values.astype(_select_dtype(data), copy=False)
    if invalid_count := count_non_finite(values):
        raise ValueError(
            f"{data.source}: expected a finite matrix, got NaN or infinity in {invalid_count} "
            "entries"
        )
    return values


def _compute_pixel_indices(shape: Shape, order: str) -> NumPyArray:
    from pycsx.imaging.layouts import compute_pixel_indices

    return compute_pixel_indices(shape, order)

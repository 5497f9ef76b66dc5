"""Conversions and checks that the public functions share. Importing this does not import torch."""

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    import torch
    from torch import Tensor

type NumPyArray = npt.NDArray[Any]
type Array = Tensor | NumPyArray
type Device = torch.device | str
ArrayT = TypeVar("ArrayT", "Tensor", NumPyArray)


def as_tensor(value: object, name: str) -> Tensor:
    """Convert a NumPy array to a tensor, sharing its memory if possible. Tensors pass through.

    The masked entries of a masked array become NaN.
    """
    import torch

    if type(value) is torch.Tensor or isinstance(value, torch.Tensor):  # the first test is faster
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(value).__name__}")
    if value.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, got dtype {value.dtype}")
    if type(value) is not np.ndarray:
        value = fill_masked(value)
    is_shareable = value.flags.writeable and value.flags.aligned and value.dtype.isnative
    if not is_shareable or any(stride < 0 or stride % value.itemsize for stride in value.strides):
        value = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value)


def fill_masked(array: NumPyArray) -> NumPyArray:
    """Return `array` as a plain ndarray, with NaN in its masked entries if it has any."""
    if type(array) is not np.ndarray and np.ma.is_masked(array):  # importing np.ma is slow
        return np.where(np.ma.getmaskarray(array), np.nan, np.asarray(array))
    return np.asarray(array)


def as_floating(tensor: Tensor) -> Tensor:
    """Integers become float64, as in NumPy, and half precision becomes float32."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.double()
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def match_array_type(original: ArrayT, result: Tensor) -> ArrayT:
    """Return `result` as a NumPy array if `original` is one."""
    return result.numpy(force=True) if isinstance(original, np.ndarray) else result


def validate_integer(value: object, name: str, minimum: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_dtype_and_device(
    tensor: Tensor, name: str, reference: Tensor, reference_name: str
) -> None:
    """Require the dtype and device of `reference`."""
    if tensor.dtype != reference.dtype:
        raise TypeError(
            f"{name} must have the dtype of {reference_name} ({reference.dtype}), "
            f"got {tensor.dtype}"
        )
    check_device(tensor, name, reference, reference_name)


def check_device(tensor: Tensor, name: str, reference: Tensor, reference_name: str) -> None:
    if tensor.device != reference.device:
        raise ValueError(
            f"{name} must be on the device of {reference_name} ({reference.device}), got "
            f"{tensor.device}; move it with .to({reference_name}.device)"
        )


def validate_probability(value: float, name: str = "level") -> float:
    if not (type(value) is float or isinstance(value, numbers.Real)) or not 0 < value < 1:
        raise ValueError(f"{name} must be a number between 0 and 1, such as 0.95, got {value!r}")
    return float(value)


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    return tuple([validate_integer(length, "each side of shape") for length in sizes])


def flatten_batch(x: Tensor, shape: tuple[int, ...], name: str) -> tuple[Tensor, tuple[int, ...]]:
    """Reshape `[..., *shape]` or `[..., prod(shape)]` to a matrix; also return the batch shape."""
    size = math.prod(shape)
    # The last axis goes first, so that torch.export does not compare a dynamic batch size.
    is_shaped = x.shape[-1:] == shape[-1:] and x.shape[-len(shape) :] == shape
    axes = len(shape) if is_shaped else int(x.shape[-1:] == (size,))
    if not axes:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape (..., {expected}), got {tuple(x.shape)}")
    return x.reshape(-1, size), tuple(x.shape[:-axes])


def check_finite_matrix(matrix: Tensor) -> None:
    if bad_count := int((~matrix.isfinite()).sum()):
        raise ValueError(f"A must be finite, got NaN or infinity in {bad_count} entries")


def check_finite_signals(x: Tensor, name: str) -> None:
    if bad_count := int((~x.isfinite().flatten(1).all(dim=1)).sum()):
        raise ValueError(
            f"{name} must be finite, got NaN or infinity in {bad_count} of {len(x)} signals"
        )


def factor_near_square(count: int) -> tuple[int, int]:
    """Return the rows and columns of the rectangle of `count` pixels that is most like a square."""
    rows = max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)
    return rows, count // rows

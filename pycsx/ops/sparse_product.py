"""Products with a real SciPy matrix in CSR or CSC format, on all threads. Not differentiable."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pycsx.ops import backend

_DTYPES = {np.dtype("f4"): torch.float32, np.dtype("f8"): torch.float64}


def can_multiply_sparse(matrix: Any, x: Tensor) -> bool:
    """Return whether `multiply_sparse` supports these arguments, and keeps the precision of `x`."""
    if matrix.format not in ("csr", "csc") or not backend.supports_cpu_kernels(x):
        return False
    dtype = _DTYPES.get(matrix.dtype)
    return (
        dtype is not None
        and torch.promote_types(dtype, x.dtype) is dtype
        and matrix.indices.dtype == matrix.indptr.dtype == np.int32
    )


def multiply_sparse(matrix: Any, x: Tensor, transposed: bool) -> Tensor:
    """Multiply each row of `x` by `matrix` or its transpose, in the dtype of `matrix`.

    As in SciPy's own products, the indices of `matrix` are not checked.
    """
    rows, columns = matrix.shape
    if matrix.format == "csc":
        rows, columns, transposed = columns, rows, not transposed
    input_size, output_size = (rows, columns) if transposed else (columns, rows)
    if x.dim() != 2 or x.shape[1] != input_size:
        raise ValueError(f"x must have shape (batch, {input_size}), got {tuple(x.shape)}")
    x = backend.make_contiguous(x.to(_DTYPES[matrix.dtype]))
    arrays = [np.ascontiguousarray(each) for each in (matrix.data, matrix.indices, matrix.indptr)]
    out = x.new_empty((x.shape[0], output_size))
    backend.cpu.typed[x.dtype].sparse_product(
        backend.cpu.get_launch_context(x),
        values=arrays[0].ctypes.data,
        column_indices=arrays[1].ctypes.data,
        row_offsets=arrays[2].ctypes.data,
        x=x.data_ptr(),
        out=out.data_ptr(),
        batch=x.shape[0],
        rows=rows,
        columns=columns,
        transposed=transposed,
    )
    return out

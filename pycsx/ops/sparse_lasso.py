"""The native LASSO on a real sparse matrix, on the CPU. `pycsx.lasso` is its interface."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pycsx.ops._soft_threshold import soft_threshold_reference
from pycsx.ops.backend import get_addresses, get_backend, validate_kernel_input
from pycsx.ops.check import compute_error, register_check

_MAX_SIZE = 2**31


def has_sparse_lasso(y: Tensor) -> bool:
    """Return whether the native module for `y` has this kernel."""
    return y.is_cpu and "sparse_lasso" in get_backend(y).kernels.KERNEL_NAMES


class SparseLassoKernel:
    """Holds a SciPy sparse `matrix` in canonical CSC form, which may share its memory.

    `intercept_direction` `[m]` is a float64 unit vector that is projected out of y and A.
    """

    def __init__(self, matrix: Any, intercept_direction: Tensor | None = None) -> None:
        self.m, self.n = matrix.shape
        if not (0 < self.m < _MAX_SIZE and 0 < self.n < _MAX_SIZE):
            raise ValueError(f"A must have 1 to 2^31 - 1 rows and columns, got {matrix.shape}")
        csc = matrix.tocsc()
        csc.check_format()  # the kernel does not check the indices
        if not csc.has_canonical_format:
            csc = csc.copy()
            csc.sum_duplicates()
        self._csc, self._intercept_direction = csc, intercept_direction

    def __call__(
        self,
        y: Tensor,
        lam: Tensor,
        weights: Tensor | None,
        x0: Tensor | None,
        positive: bool,
        tol: float,
        max_iter: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the solutions, relative gaps and sweep counts for `y` `[B, m]`."""
        if y.dtype not in (torch.float32, torch.float64) or not has_sparse_lasso(y):
            raise TypeError(f"y must be float32 or float64 on the CPU, got {y.dtype} on {y.device}")
        batch, m, n, csc = len(y), self.m, self.n, self._csc
        has_batched_weights = weights is not None and weights.dim() == 2
        arguments = {
            "y": (y, (batch, m), y.dtype),
            "lam": (lam, (batch,), y.dtype),
            "weights": (weights, (batch, n) if has_batched_weights else (n,), y.dtype),
            "x0": (x0, (batch, n), y.dtype),
            "intercept_direction": (self._intercept_direction, (m,), torch.float64),
        }
        inputs = {
            name: validate_kernel_input(tensor, name, shape, dtype, y.device)
            for name, (tensor, shape, dtype) in arguments.items()
        }
        arrays = {
            "column_starts": np.require(csc.indptr, np.int64, ["C", "A"]),
            "row_indices": np.require(csc.indices, np.int32, ["C", "A"]),
            "values": np.require(csc.data, f"f{y.dtype.itemsize}", ["C", "A"]),
        }
        x, gap = y.new_empty(batch, n), y.new_empty(batch)
        iterations = y.new_empty(batch, dtype=torch.int64)
        if batch:
            backend = get_backend(y)
            backend.typed[y.dtype].sparse_lasso(
                backend.get_launch_context(y),
                **get_addresses(inputs | {"x": x, "gap": gap, "iterations": iterations}),
                **{name: array.ctypes.data for name, array in arrays.items()},
                batch=batch,
                m=m,
                n=n,
                has_batched_weights=has_batched_weights,
                positive=positive,
                tol=tol,
                max_iter=max_iter,
            )
        return x, gap, iterations


def _check_kernel(device: str) -> float | None:
    """Return the error in the fixed-point condition that characterizes the minimizer."""
    import scipy.sparse

    A, y, lam = torch.randn(40, 80) * (torch.rand(40, 80) < 0.2) / 3, torch.randn(20, 40), 0.5
    if not has_sparse_lasso(y.to(device)):
        return None
    kernel = SparseLassoKernel(scipy.sparse.csc_array(A.numpy()))
    x = kernel(y, torch.full((20,), lam), None, None, False, 1e-9, 10_000)[0].double()
    return compute_error(soft_threshold_reference(x + (y - x @ A.double().T) @ A.double(), lam), x)


register_check("sparse lasso", _check_kernel)

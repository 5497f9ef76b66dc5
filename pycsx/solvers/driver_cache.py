"""Keeps a prepared driver for as long as the caller's operator is unchanged."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import as_tensor
from pycsx._core.dask_arrays import is_dask
from pycsx._core.graphs import is_capturing_graph
from pycsx._core.snapshot import Snapshot
from pycsx.ops import backend
from pycsx.sensing import Operator
from pycsx.solvers.array_lasso import ArrayLasso
from pycsx.solvers.derivatives import is_transform_active
from pycsx.solvers.driver import Driver
from pycsx.solvers.system import System

_TORCH_DTYPES = {np.dtype(np.float32): torch.float32, np.dtype(np.float64): torch.float64}


class DriverCache:
    """A driver, and the caller's `A`, `basis` and `shape` from which it is rebuilt.

    Attributes:
        driver: The latest driver. Only `get_driver` makes sure that it is current.
        kernels: The kernels derived from `driver`, by dtype. They are dropped with it.
    """

    def __init__(
        self,
        driver: Driver,
        A: object,
        basis: str | Operator | None,
        shape: int | Sequence[int] | None,
    ) -> None:
        self.driver, self._A, self._basis, self._shape = driver, A, basis, shape
        self.kernels: dict[np.dtype[Any], ArrayLasso | None] = {}
        self._snapshot: Snapshot | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_snapshot": None, "kernels": {}}

    def get_driver(self, y: object) -> Driver:
        """Return a driver for `y` and the current values of `A` and `basis`."""
        if is_transform_active() or is_dask(y):  # a wrapped or lazy call cannot share the state
            return self._make_driver()
        if isinstance(y, Tensor) and is_capturing_graph(y):  # a comparison would synchronize
            return self._make_driver() if self._snapshot is None else self.driver
        tensors = self.get_source_tensors()
        if tensors and tensors[0].dim() == 2 and tensors[0].stride(0) == 1:
            # Column-major memory compares fastest as it is. The extra entry records that order.
            tensors = [tensors[0].mT, *tensors[1:], tensors[0][:0]]
        if self._snapshot is None or not self._snapshot.matches(tensors):
            self.kernels.clear()
            self.driver, self._snapshot = self._make_driver(), Snapshot(tensors)
        return self.driver

    def get_source_tensors(self) -> list[Tensor]:
        """Return the tensors of `A` and `basis`, and not the converted copies of the system."""
        if isinstance(self._A, np.ndarray | Tensor):
            tensors = [as_tensor(self._A, "A")]
        else:
            tensors = self.driver.system.sensing.get_tensors()
        return tensors + self._basis.get_tensors() if isinstance(self._basis, Operator) else tensors

    def get_matrix_address(self, dtype: np.dtype[Any]) -> int:
        """Return the address of the whole operator as a row-major CPU matrix of `dtype`, or 0."""
        A, shape = self._A, self.driver.system.operator.shape
        if self._basis is not None:
            return 0
        if type(A) is np.ndarray:
            flags = A.flags
            is_plain = (
                A.dtype == dtype and A.shape == shape and flags.c_contiguous and flags.aligned
            )
            return backend.cpu.kernels.get_buffer_address(A) if is_plain else 0
        matrix = A.get_matrix() if isinstance(A, Operator) else A
        if not (isinstance(matrix, Tensor) and matrix.is_cpu and matrix.is_contiguous()):
            return 0
        is_plain = matrix.dtype is _TORCH_DTYPES[dtype] and matrix.shape == shape
        return matrix.data_ptr() if is_plain and not matrix.is_neg() else 0

    def _make_driver(self) -> Driver:
        # The system outlives this call, so autograd must be able to use it in any later mode.
        with torch.inference_mode(False), torch.enable_grad():
            system = System(self._A, self._basis, self._shape)
        return dataclasses.replace(self.driver, system=system, expected_signal_count=math.inf)

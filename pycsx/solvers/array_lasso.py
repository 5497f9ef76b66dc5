"""The native LASSO on NumPy arrays. This module does not import torch.

Creating and validating tensors takes longer than solving a small problem, so plain calls come here
first. Whatever is not plain, or does not converge, returns None: the driver then solves it, and
reports the error or the warning.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from pycsx._core import native
from pycsx._core.arguments import NumPyArray

DEFAULT_MAX_ITER = 100_000
SOLVES_PER_SEARCH = 3
MIN_GEMM_BATCH_SIZE = 12  # below this, a matrix product is slower than the kernel's own products
MAX_GRAM_COLUMNS = 8192  # 512 MB
_COLUMNS_PER_SOLVE = 32  # the Gram matrix pays off with one solve per this many columns
_MAX_IN_PLACE_SOLVES = 2  # more are faster on a column-major copy of A
_MAX_SIZE = 2**30


def benefits_from_gram(column_count: int, solve_count: float) -> bool:
    """Return whether the Gram matrix saves more time in `solve_count` solves than it takes."""
    return column_count <= (solve_count - 1) * _COLUMNS_PER_SOLVE


def is_plain_matrix(A: object) -> bool:
    """Return whether `A` is a matrix that `ArrayLasso` takes."""
    if type(A) is not np.ndarray or A.ndim != 2 or A.dtype not in (np.float32, np.float64):
        return False
    return A.size > 0 and max(A.shape) < _MAX_SIZE


class ArraySolution(NamedTuple):
    """The fields of `Result`, and the objectives, for signals that have all converged."""

    x: NumPyArray
    gap: NumPyArray
    iterations: NumPyArray
    lam: NumPyArray
    objective: NumPyArray


class ArrayLasso:
    """Solves the LASSO for one matrix, whose Gram matrix it forms once that pays off.

    Args:
        A: A float32 or float64 matrix `[m, N]`. It is not copied, so it must not change.
        positive: Whether to constrain `x` to be non-negative.
        l2: Adds `0.5 * l2 * |x|^2`.
        is_centered: Whether to subtract each column's mean from it, for a float64 `A`.
        gram: `A'A + l2 I` in float64, if it is known.
        kernels: The native module. Default: that of this processor.

    Attributes:
        means: If `is_centered`, the columns' means `[N]`, after the first call.

    Raises:
        ValueError: If `A` is not such a matrix, or `gram` does not match it.
    """

    def __init__(
        self,
        A: NumPyArray,
        positive: bool = False,
        *,
        l2: float = 0.0,
        is_centered: bool = False,
        gram: NumPyArray | None = None,
        kernels: ModuleType | None = None,
    ) -> None:
        if not is_plain_matrix(A) or (is_centered and A.dtype != np.float64):
            raise ValueError(
                "A must be a non-empty float32 or float64 matrix, and float64 if is_centered, got "
                f"{getattr(A, 'dtype', type(A).__name__)} of shape {np.shape(A)}"
            )
        self._kernels = kernels or native.load_kernels()
        self._typed = self._kernels.float32 if A.dtype == np.float32 else self._kernels.float64
        self._m, self._n = A.shape
        self._positive, self._l2, self._dtype = bool(positive), float(l2), A.dtype
        self.means = np.empty(self._n) if is_centered else None
        self._needs_centering, self._solve_count = is_centered, 0
        self._checksum: bytearray | None = None
        self._gram: NumPyArray | None = None
        self._gram_addresses = 0, 0
        self._set_matrix(A if A.flags.forc and A.flags.aligned else A.copy())
        if gram is not None:
            if gram.shape != (self._n, self._n):
                raise ValueError(f"gram must have shape {(self._n, self._n)}, got {gram.shape}")
            self._set_gram(np.require(gram, np.float64, ["C", "A"]))

    def accepts_measurements(self, y: NumPyArray) -> bool:
        """Return whether `y` is a non-empty, contiguous `[..., m]` with the dtype of `A`."""
        flags, matches = y.flags, y.dtype == self._dtype and y.shape[-1:] == (self._m,)
        return matches and y.size > 0 and flags.c_contiguous and flags.aligned

    def __call__(
        self,
        y: NumPyArray,
        lam: float | NumPyArray | None,
        tol: float = 1e-4,
        *,
        sigma: float | None = None,
        correlations: NumPyArray | None = None,
    ) -> ArraySolution | None:
        """Solve for each signal in `y` `[..., m]`, or return None.

        Args:
            y: The measurements.
            lam: A number, an array `[...]`, a path `[L, ...]`, or None to select it.
            tol: As for `pycsx.lasso`.
            sigma: As for `pycsx.lasso`.
            correlations: The result of `correlate_if_unchanged` for this `y`.
        """
        if not (0 < tol < 1 and self.accepts_measurements(y)):
            return None
        lams, batch = self._convert_lam(lam, sigma, y.shape[:-1]), y.size // self._m
        if lams is None or (batch > 1 and not np.isfinite(y).all()):
            return None
        if self._gram is None:
            self._reserve_solves(lams.size * (SOLVES_PER_SEARCH if lam is None else 1))
        if correlations is None and self._gram is not None and batch >= MIN_GEMM_BATCH_SIZE:
            correlations = self._correlate_batch(y)
        shape, get_address = lams.shape, self._kernels.get_buffer_address
        x, gap = np.empty((*shape, self._n), y.dtype), np.empty(shape, y.dtype)
        iterations, objective = np.empty(shape, np.int64), np.empty(shape)
        norms = None if sigma is None else np.full(batch, sigma * math.sqrt(self._m), y.dtype)
        search_rule = native.LAM_MINIMUM_RISK if sigma is None else native.LAM_RESIDUAL_NORM
        self._typed.lasso(
            native.get_launch_context(),
            batch=batch,
            m=self._m,
            n=self._n,
            columns=self._address,
            is_row_major=self._is_row_major,
            means=get_address(self.means) if self._needs_centering else 0,
            l2=self._l2,
            norms=self._gram_addresses[0],
            gram=self._gram_addresses[1],
            correlations=0 if correlations is None else get_address(correlations),
            y=get_address(y),
            lam_rule=search_rule if lam is None else native.LAM_GIVEN,
            path_length=lams.size // batch,
            lam=get_address(lams),
            residual_norms=0 if norms is None else get_address(norms),
            rank=self._m,
            weights=0,
            has_batched_weights=False,
            x0=0,
            positive=self._positive,
            tol=tol,
            max_iter=DEFAULT_MAX_ITER,
            x=get_address(x),
            gap=get_address(gap),
            iterations=get_address(iterations),
            objective=get_address(objective),
            workspace=0,
        )
        if not (gap.item() if gap.size == 1 else gap.max()) <= tol:
            return None
        return ArraySolution(x, gap, iterations, lams, objective)

    def correlate_if_unchanged(self, matrix_address: int, y: NumPyArray) -> NumPyArray | None:
        """Return A'y for the matrix at `matrix_address`, or None if that differs from `A`.

        That matrix is row-major, with the shape and dtype of `A`. A checksum of it is taken in the
        same pass as A'y. `accepts_measurements(y)` must hold.
        """
        correlations, checksum = self._run_correlate(matrix_address, y)
        if self._checksum is None:
            matrix = np.ascontiguousarray(self._matrix)
            self._checksum = self._run_correlate(self._kernels.get_buffer_address(matrix), y)[1]
        return correlations if checksum == self._checksum else None

    def _run_correlate(self, matrix_address: int, y: NumPyArray) -> tuple[NumPyArray, bytearray]:
        batch, get_address = y.size // self._m, self._kernels.get_buffer_address
        correlations, checksum = np.empty((batch, self._n)), bytearray(8 * self._n)
        self._typed.correlate(
            (1, 0, 0),
            matrix=matrix_address,
            y=get_address(y),
            correlations=get_address(correlations),
            checksum=get_address(checksum),
            batch=batch,
            m=self._m,
            n=self._n,
        )
        return correlations, checksum

    def _convert_lam(
        self, lam: Any, sigma: float | None, batch_shape: tuple[int, ...]
    ) -> NumPyArray | None:
        """Return the kernel's array of lams, or None if the arguments are not plain."""
        if lam is None:
            if self._l2 or not (sigma is None or 0 <= sigma < math.inf):
                return None
        elif sigma is not None:
            return None
        elif type(lam) is np.ndarray:
            fits = lam.size and lam.dtype.kind == "f" and batch_shape in (lam.shape, lam.shape[1:])
            is_valid = fits and lam.min() >= 0 and lam.max() <= np.finfo(self._dtype).max
            return np.array(lam, self._dtype, order="C") if is_valid else None
        elif not (isinstance(lam, int | float) and 0 <= lam < 1e38):
            return None
        lams = np.empty(batch_shape, self._dtype)
        lams.fill(lam or 0)  # faster than np.full
        return lams

    def _reserve_solves(self, count: int) -> None:
        self._solve_count += count
        has_gram = self._n <= MAX_GRAM_COLUMNS and benefits_from_gram(self._n, self._solve_count)
        if not has_gram and self._solve_count <= _MAX_IN_PLACE_SOLVES:
            return
        if self._needs_centering:
            with np.errstate(invalid="ignore"):
                self.means, self._needs_centering = self._matrix.mean(axis=0), False
                self._set_matrix(self._matrix - self.means)
        if has_gram:
            self._set_gram(self._compute_gram())
        elif self._is_row_major:
            columns = np.empty((self._n, self._m), self._dtype)
            self._kernels.rearrange(
                native.get_launch_context(),
                x=self._address,
                out=self._kernels.get_buffer_address(columns),
                batch=1,
                rows=self._m,
                columns=self._n,
                element_bytes=columns.itemsize,
            )
            self._set_matrix(columns.T)

    def _set_matrix(self, matrix: NumPyArray) -> None:
        self._matrix, self._is_row_major = matrix, not matrix.flags.f_contiguous
        self._address = self._get_matrix_address(matrix)
        self._double_matrix = matrix if matrix.dtype == np.float64 else None

    def _set_gram(self, gram: NumPyArray) -> None:
        self._norms = np.sqrt(gram.diagonal())
        get_address = self._kernels.get_buffer_address
        self._gram_addresses, self._gram = (get_address(self._norms), get_address(gram)), gram

    def _get_matrix_address(self, matrix: NumPyArray) -> int:
        return self._kernels.get_buffer_address(matrix if self._is_row_major else matrix.T)  # type: ignore[no-any-return]

    def _get_double_address(self) -> int:
        if self._double_matrix is None:
            self._double_matrix = self._matrix.astype(np.float64)
        return self._get_matrix_address(self._double_matrix)

    def _compute_gram(self) -> NumPyArray:
        gram = np.empty((self._n, self._n))
        self._kernels.float64.gram(
            native.get_launch_context(),
            vectors=self._get_double_address(),
            is_transposed=self._is_row_major,
            out=self._kernels.get_buffer_address(gram),
            count=self._n,
            length=self._m,
        )
        gram.ravel()[:: self._n + 1] += self._l2
        return gram

    def _correlate_batch(self, y: NumPyArray) -> NumPyArray:
        rows, get_address = y.astype(np.float64, copy=False), self._kernels.get_buffer_address
        correlations = np.empty((y.size // self._m, self._n))
        self._kernels.float64.matmul(
            native.get_launch_context(),
            left=get_address(rows),
            right=self._get_double_address(),
            out=get_address(correlations),
            rows=len(correlations),
            inner=self._m,
            columns=self._n,
            is_right_transposed=not self._is_row_major,
        )
        return correlations

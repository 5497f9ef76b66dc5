"""The matrix product that the solvers and models use."""

import torch
from torch import Tensor

from pycsx._core.arguments import check_dtype_and_device
from pycsx._core.precision import use_full_precision
from pycsx.ops import backend
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import can_skip_dispatch

_MIN_ROWS = 12  # with fewer, packing the right factor into panels costs more than it saves
_MIN_COLUMNS = 8  # with fewer, a panel is mostly padding

matmul_reference = use_full_precision(torch.matmul)


def matmul(left: Tensor, right: Tensor, prefers_kernel: bool = False) -> Tensor:
    """Return `left @ right`, whatever the autocast and TF32 settings.

    The native kernel runs on AVX-512 processors, or on any if `prefers_kernel`, for large real
    matrices that need no derivative. Every other product is torch's.
    """
    if (
        (backend.cpu.name == "avx512" or (prefers_kernel and backend.cpu.has_cpu_kernels))
        and can_skip_dispatch(left, right)
        and left.is_cpu
        and right.is_cpu
        and left.dtype == right.dtype
        and left.dtype in (torch.float32, torch.float64)
        and left.dim() == right.dim() == 2
        and left.shape[0] >= _MIN_ROWS
        and left.shape[1] == right.shape[0]
        and right.shape[0] > 0
        and right.shape[1] >= _MIN_COLUMNS
    ):
        return run_matmul_kernel(left, right)
    return matmul_reference(left, right)


def run_matmul_kernel(left: Tensor, right: Tensor) -> Tensor:
    """Multiply non-empty real CPU matrices by the native kernel, on any instruction set."""
    (rows, inner), columns, transposed = left.shape, right.shape[1], right.mT.is_contiguous()
    check_dtype_and_device(right, "right", left, "left")
    if right.shape[0] != inner:
        raise ValueError(f"right must have {inner} rows to match left, got {right.shape[0]}")
    left = backend.make_contiguous(left)
    right = backend.make_contiguous(right.mT if transposed else right)
    out = left.new_empty(rows, columns)
    backend.cpu.typed[left.dtype].matmul(
        backend.cpu.get_launch_context(left),
        left=left.data_ptr(),
        right=right.data_ptr(),
        out=out.data_ptr(),
        rows=rows,
        inner=inner,
        columns=columns,
        is_right_transposed=transposed,
    )
    return out


def _check_kernel(device: str) -> float | None:
    left, right = torch.randn(20, 80).to(device), torch.randn(80, 40)
    if not backend.supports_cpu_kernels(left):
        return None
    return compute_error(run_matmul_kernel(left, right), left.double() @ right.double())


register_check("matmul", _check_kernel)

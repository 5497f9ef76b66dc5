"""The Gram matrix of a set of vectors."""

import torch
from torch import Tensor

from pycsx.ops import backend
from pycsx.ops.check import compute_error, register_check
from pycsx.ops.library import can_skip_dispatch
from pycsx.ops.matmul import matmul


def compute_gram(vectors: Tensor) -> Tensor:
    """Return `vectors @ vectors.T` for a matrix `[count, length]`.

    The native kernel computes one triangle, for a real CPU matrix that needs no derivative.
    """
    is_real = vectors.dtype in (torch.float32, torch.float64)
    is_native = backend.supports_cpu_kernels(vectors) and can_skip_dispatch(vectors)
    if not (is_real and is_native and vectors.numel()):
        return matmul(vectors, vectors.mT)
    (count, length), is_transposed = vectors.shape, not vectors.is_contiguous()
    vectors = backend.make_contiguous(vectors.mT if is_transposed else vectors)
    out = vectors.new_empty(count, count)
    backend.cpu.typed[vectors.dtype].gram(
        backend.cpu.get_launch_context(vectors),
        vectors=vectors.data_ptr(),
        is_transposed=is_transposed,
        out=out.data_ptr(),
        count=count,
        length=length,
    )
    return out


def _check_kernel(device: str) -> float | None:
    vectors = torch.randn(20, 80).to(device)
    if not backend.supports_cpu_kernels(vectors):
        return None
    return compute_error(compute_gram(vectors), vectors.double() @ vectors.double().T)


register_check("gram", _check_kernel)

"""Loads the native module for a tensor's device, and prepares tensors for its kernels."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pycsx._core import native
from pycsx._core.native import get_thread_count as get_thread_count
from pycsx._core.native import list_instruction_sets as list_instruction_sets

type LaunchContext = tuple[int, int, int]  # threads, CUDA device, CUDA stream


class Backend:
    """One native module. `typed[dtype]` holds its kernels for that precision.

    A kernel takes `get_launch_context(x)` and then its parameter struct's fields as keywords.
    `kernels.KERNEL_NAMES` lists the kernels that the module has.
    """

    def __init__(
        self, name: str, kernels: ModuleType, get_launch_context: Callable[[Tensor], LaunchContext]
    ) -> None:
        self.name = name
        self.kernels = kernels
        self.get_launch_context = get_launch_context
        self.has_cpu_kernels = {"matmul", "message_passing", "refine"} <= kernels.KERNEL_NAMES
        # Each runs a whole call on plain CPU tensors in native code, or else returns None.
        self.try_soft_threshold, self.try_rearrange, self.try_subpixel = [
            getattr(kernels, f"try_{op}") if self.has_cpu_kernels else lambda x, argument: None
            for op in ("soft_threshold", "rearrange", "subpixel")
        ]
        self.typed: dict[torch.dtype, Any] = {
            torch.float32: kernels.float32,
            torch.float64: kernels.float64,
            torch.complex64: kernels.float32,
            torch.complex128: kernels.float64,
        }


@functools.cache
def load_cpu_backend(name: str) -> Backend:
    return Backend(name, native.load_kernels(name), lambda _: (get_thread_count(), 0, 0))


def is_cuda_built() -> bool:
    return native.is_built("cuda")


@functools.cache
def load_cuda_backend() -> Backend:
    if not is_cuda_built():
        raise RuntimeError(
            "got a CUDA tensor, but pycsx was built without CUDA kernels; put nvcc on the PATH "
            "and run `PYCSX_CUDA=1 pip install .` in a clone of pycsx, or use the CPU"
        )

    def get_launch_context(x: Tensor) -> LaunchContext:
        return 1, x.device.index, torch.cuda.current_stream(x.device).cuda_stream

    return Backend("cuda", native.import_kernels("cuda"), get_launch_context)


cpu = load_cpu_backend(native.select_instruction_set())


def get_backend(x: Tensor) -> Backend:
    return cpu if x.is_cpu else load_cuda_backend()


def supports_cpu_kernels(x: Tensor) -> bool:
    """Return whether the native module for `x` has the CPU-only kernels."""
    return x.is_cpu and cpu.has_cpu_kernels


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def get_addresses(tensors: dict[str, Tensor | None]) -> dict[str, int]:
    return {field: 0 if tensor is None else tensor.data_ptr() for field, tensor in tensors.items()}


def make_contiguous(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor with no pending negation or conjugation."""
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_neg().resolve_conj()
    return tensor.contiguous()


def validate_kernel_input(
    tensor: Tensor | None,
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor | None:
    """Return `tensor`, made contiguous, or raise if its shape, dtype or device is unexpected."""
    if tensor is None:
        return None
    if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} of shape {shape} on {device}, got {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} on {tensor.device}"
        )
    return make_contiguous(tensor)

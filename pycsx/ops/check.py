"""Compares every kernel with its float64 reference, on the devices of this machine."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pycsx._core.seeding import use_seed
from pycsx.ops import backend

# Returns a kernel's relative error on a device, or None if the device does not have the kernel.
type CheckFunction = Callable[[str], float | None]

_TOLERANCE = 1e-4
_CHECKS: dict[str, CheckFunction] = {}


class Check(NamedTuple):
    """The result for one kernel on one device. `error` is relative."""

    device: str
    kernel: str
    error: float
    passed: bool


def register_check(kernel: str, function: CheckFunction) -> None:
    """Add a row named `kernel` to `pycsx info --check`."""
    _CHECKS[kernel] = function


def check_kernels() -> list[Check]:
    """Run every registered check on the CPU and on each GPU."""
    gpu_count = torch.cuda.device_count() if backend.is_cuda_built() else 0
    checks = []
    for device in ("cpu", *(f"cuda:{index}" for index in range(gpu_count))):
        for kernel, function in _CHECKS.items():
            with use_seed(0), torch.enable_grad():  # so that no input depends on the other checks
                if (error := function(device)) is not None:
                    checks.append(Check(device, kernel, error, error < _TOLERANCE))
    return checks


def compute_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error of `actual`. `expected` is on the CPU."""
    return float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())


def compare_with_reference(
    native: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    device: str,
    *options: object,
) -> float:
    """Return the largest error in `native(x, *options)` and its gradients, at a random x."""
    arguments, results = (torch.randn(20, 4, 256), *options), []
    for function, target, dtype in (
        (native, device, torch.float32),
        (reference, "cpu", torch.float64),
    ):
        inputs = [
            value.to(target, dtype, copy=True).requires_grad_() if torch.is_tensor(value) else value
            for value in arguments
        ]
        out, leaves = function(*inputs), list(filter(torch.is_tensor, inputs))
        results.append((out, *torch.autograd.grad(out, leaves, out.detach())))
    return float(torch.tensor(list(map(compute_error, *results, strict=True))).max())

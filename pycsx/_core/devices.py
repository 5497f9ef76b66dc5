"""Validation of a device that a user names."""

import re

from pycsx._core import native


def validate_device(device: object) -> str:
    """Return the name of `device` if pycsx can compute on it. Only a GPU needs torch imported."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9]\d*))?", name := str(device).lower())):
        raise ValueError(f"`device` must be cpu, cuda or cuda:N, got {name!r}")
    if name != "cpu":
        import torch

        if int(match[1] or 0) >= (gpu_count := torch.cuda.device_count()):
            raise ValueError(f"`device={name}` is not available: torch finds {gpu_count} GPUs")
        if not native.is_built("cuda"):
            raise ValueError(f"`device={name}` needs pycsx built with nvcc on the PATH")
    return name

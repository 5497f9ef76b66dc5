"""Native kernels for the CPU and CUDA. Importing this registers them as `torch.ops.pycsx.*`."""

# Importing an op's module registers the op and its check.
from pycsx.ops import (  # noqa: F401
    axis_transforms,
    dense_lasso,
    fused_lasso,
    gram,
    group_lasso,
    image_filter,
    matching_pursuit,
    matmul,
    message_passing,
    mixed_lasso,
    parallel_imaging,
    proximal,
    radon,
    reference,
    refine,
    sparse_lasso,
    total_variation,
)
from pycsx.ops._conv_stack import conv_stack
from pycsx.ops._hadamard import hadamard
from pycsx.ops._rearrange import rearrange, subpixel
from pycsx.ops._soft_threshold import soft_threshold
from pycsx.ops._wavelet import get_lowpass_filter as get_lowpass_filter
from pycsx.ops._wavelet import wavelet
from pycsx.ops.conv_selection import is_faster_than_torch

__all__ = [
    "conv_stack",
    "hadamard",
    "is_faster_than_torch",
    "rearrange",
    "reference",
    "soft_threshold",
    "subpixel",
    "wavelet",
]

"""One small call of each op, for the tests that every op must pass."""

import torch

from tests.helpers import make_random_layers


def _make_conv_stack_arguments():
    weights, biases = make_random_layers((2, 3, 2), (9, 4))
    return torch.randn(5, 2, 30), weights, [biases[0], None], [0.1, 1.0]


SAMPLES = {
    "rearrange": lambda: (torch.randn(5, 12), 4),
    "subpixel": lambda: (torch.randn(5, 3, 4),),
    "soft_threshold": lambda: (torch.randn(5, 20), torch.rand(20)),
    "conv_stack": _make_conv_stack_arguments,
    "hadamard": lambda: (torch.randn(5, 16),),
    "wavelet": lambda: (torch.randn(5, 6, 12), "db2", 2, 1, False),
}

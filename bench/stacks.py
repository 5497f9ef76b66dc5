"""Convolution stacks of many shapes, drawn from a seed."""

import itertools
import math
import random
from typing import NamedTuple

import torch


def count_min_multiply_adds(output_count, weight_shape):
    """A lower bound for a layer: the products of spectra alone, with no transform and no overlap.

    An FFT takes 2 real multiply-adds per output and input channel. Winograd's algorithm takes 8 for
    9 - taps outputs in 1-D, and longer tiles lose too much accuracy.
    """
    taps = math.prod(weight_shape[2:])
    return output_count * weight_shape[1] * (8 / (9 - taps) if taps < 5 else 2)


class Case(NamedTuple):
    batch: int
    length: int
    channels: tuple
    taps: int

    def __str__(self):
        return f"B{self.batch}-L{self.length}-C{'.'.join(map(str, self.channels))}-K{self.taps}"

    def count_multiply_adds(self):
        pairs = sum(ins * outs for ins, outs in itertools.pairwise(self.channels))
        return self.batch * self.length * pairs * self.taps

    def count_min_multiply_adds(self):
        return sum(
            count_min_multiply_adds(self.batch * self.length * outs, (outs, ins, self.taps))
            for ins, outs in itertools.pairwise(self.channels)
        )

    def make_tensors(self, dtype=torch.float32):
        layers = [
            torch.nn.Conv1d(ins, outs, self.taps, dtype=dtype).requires_grad_(False)
            for ins, outs in itertools.pairwise(self.channels)
        ]
        x = torch.randn(self.batch, self.channels[0], self.length, dtype=dtype)
        slopes = [0.0] * (len(layers) - 1) + [1.0]
        return x, [layer.weight for layer in layers], [layer.bias for layer in layers], slopes


CORNERS = [
    Case(1, 64, (1, 1), 3),
    Case(1, 64, (64, 64), 3),
    Case(1, 64, (64, 64, 64), 255),
    Case(1, 1_000_000, (1, 1), 3),
    Case(1, 1_000_000, (1, 1), 255),
    Case(1, 100_000, (64, 64), 3),
    Case(10_000, 64, (1, 1), 3),
    Case(1000, 64, (64, 64, 64), 3),
    Case(32, 512, (64, 64), 255),
]


def draw(count, seed):
    """Sizes uniform in their logarithm, less those that would take torch many seconds."""
    rng = random.Random(seed)

    def sample_log_uniform(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    cases = []
    while len(cases) < count:
        channels = tuple(sample_log_uniform(1, 64) for _ in range(rng.randint(2, 7)))
        case = Case(
            sample_log_uniform(1, 10_000),
            sample_log_uniform(64, 1_000_000),
            channels,
            sample_log_uniform(3, 255) | 1,
        )
        if case.count_multiply_adds() < 2e10 and case.batch * case.length * max(channels) < 4e7:
            cases.append(case)
    return cases

"""Reproducible random numbers that leave the caller's generator unchanged."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's default CPU generator for the block, and restore its state afterward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield

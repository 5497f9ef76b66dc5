"""Convex penalties for `pycsx.solve`. Add them with `+` and weight them with `*`."""

from pycsx.penalties.base import Penalty, Sum, Term
from pycsx.penalties.sparsity import L1, GroupL2, NonNegative, SparsityNorm
from pycsx.penalties.squared_l2 import SquaredL2
from pycsx.penalties.total_variation import TotalVariation
from pycsx.penalties.undecimated_wavelet import UndecimatedWavelet

__all__ = [
    "L1",
    "GroupL2",
    "NonNegative",
    "Penalty",
    "SparsityNorm",
    "SquaredL2",
    "Sum",
    "Term",
    "TotalVariation",
    "UndecimatedWavelet",
]

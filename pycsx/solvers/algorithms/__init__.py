"""The iterations that the solver driver runs."""

from pycsx.solvers.algorithms.base import Algorithm, IterationLoop, State
from pycsx.solvers.algorithms.block_descent import BlockDescent
from pycsx.solvers.algorithms.circulant_splitting import CirculantSplitting
from pycsx.solvers.algorithms.coordinate_descent import CoordinateDescent
from pycsx.solvers.algorithms.fused_lasso import DifferenceLasso, FusedLassoSplitting
from pycsx.solvers.algorithms.message_passing import MessagePassing
from pycsx.solvers.algorithms.mixed_precision import MixedPrecision
from pycsx.solvers.algorithms.primal_dual import PrimalDual
from pycsx.solvers.algorithms.proximal import DouglasRachford, Fista
from pycsx.solvers.algorithms.sparse_descent import SparseDescent

__all__ = [
    "Algorithm",
    "BlockDescent",
    "CirculantSplitting",
    "CoordinateDescent",
    "DifferenceLasso",
    "DouglasRachford",
    "Fista",
    "FusedLassoSplitting",
    "IterationLoop",
    "MessagePassing",
    "MixedPrecision",
    "PrimalDual",
    "SparseDescent",
    "State",
]

"""Measurement operators and sparsifying bases.

Call an operator to apply it. Combine operators with `@`, `+`, `-`, `*`, `.H` and `stack`.
"""

from pycsx.sensing.bases import DCTBasis, Wavelet, as_basis
from pycsx.sensing.blocks import Blocks
from pycsx.sensing.coils import Coils
from pycsx.sensing.conversion import as_operator, stack
from pycsx.sensing.convolution import Convolution
from pycsx.sensing.external import from_functions
from pycsx.sensing.matrices import Bernoulli, Gaussian, Matrix
from pycsx.sensing.nonuniform import NonUniformFourier
from pycsx.sensing.operator import Operator, OrthogonalRows
from pycsx.sensing.radon import Radon
from pycsx.sensing.subsampled import DCT, Fourier, Hadamard, random_mask

__all__ = [
    "DCT",
    "Bernoulli",
    "Blocks",
    "Coils",
    "Convolution",
    "DCTBasis",
    "Fourier",
    "Gaussian",
    "Hadamard",
    "Matrix",
    "NonUniformFourier",
    "Operator",
    "OrthogonalRows",
    "Radon",
    "Wavelet",
    "as_basis",
    "as_operator",
    "from_functions",
    "random_mask",
    "stack",
]

"""The ridge penalty."""

from torch import Tensor

from pycsx._core.linalg import compute_inner_products
from pycsx.penalties.base import Penalty


class SquaredL2(Penalty):
    """Half the squared Euclidean norm, `0.5 * |x|^2`. With `L1` it forms the elastic net."""

    strong_convexity = 1.0
    prox_order = 3

    def compute_value(self, z: Tensor) -> Tensor:
        return compute_inner_products(z, z) / 2

    def prox(self, z: Tensor, step: Tensor) -> Tensor:
        return z / (1 + step)

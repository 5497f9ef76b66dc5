"""Selects the basis of the sparse methods by recovery error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pycsx import sensing, solvers
from pycsx._core.noise import add_noise
from pycsx.evaluation.methods import record_warnings
from pycsx.evaluation.metrics import compute_nmse

_BASES = ("identity", "dct", "haar", "db4")
_MAX_SIGNALS, _MIN_SIGNALS, _MAX_VALUES = 64, 4, 1 << 15


def select_basis(
    x: Tensor, operators: Sequence[sensing.Operator], snr_db: float | None, seed: int
) -> str:
    """Return the basis in which the default LASSO best recovers a sample of the signals `x`.

    The L1 norm of the coefficients is a poor guide: it ranks Haar first for ECG, where the LASSO's
    error with db4 is little over half as large. Each operator's error counts by its logarithm.
    """
    x = x[x.flatten(1).any(dim=1)]
    if not len(x):
        return _BASES[0]
    count = min(len(x), _MAX_SIGNALS, max(_MIN_SIGNALS, _MAX_VALUES // x[0].numel()))
    x = x[torch.linspace(0, len(x) - 1, count).round().long()]
    measurements = [add_noise(A(x), snr_db, torch.Generator().manual_seed(seed)) for A in operators]

    def compute_log_error(name: str) -> float:
        basis = None if name == "identity" else name
        errors = [
            compute_nmse(solvers.lasso(A, y, basis=basis).x, x).mean()
            for A, y in zip(operators, measurements, strict=True)
        ]
        return float(torch.stack(errors).log().sum())

    with record_warnings():  # a poor basis may not converge
        return min(_BASES, key=compute_log_error)

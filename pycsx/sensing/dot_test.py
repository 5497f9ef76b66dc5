"""The dot test: `<A x, y>` equals `<x, A.H y>` if `apply_adjoint` is the adjoint of `apply`."""

import numpy as np
import torch
from torch import Tensor

from pycsx._core.precision import use_full_precision
from pycsx.sensing.operator import Operator

# Relative to the standard deviation of the inner products, so that it does not depend on the size.
# Rounding in single precision stays an order of magnitude below it.
RELATIVE_TOLERANCE = 2e-4
_PROBE_COUNT = 2


@use_full_precision
@torch.no_grad()
def verify_adjoint(operator: Operator) -> None:
    """Run the dot test, and record on `operator` that it passed.

    Raises:
        ValueError: If a result has the wrong shape or dtype or is not finite, or the test fails.
    """
    (m, n), template = operator.shape, operator.get_probe_template()
    is_complex_linear = operator.is_complex and not operator.real_signals
    x = sample_normal(n, template, is_complex_linear)
    y = sample_normal(m, template, operator.is_complex, seed=1)
    forward, backward = operator.apply(x), operator.apply_adjoint(y)
    for name, result, expected in (("apply", forward, y), ("apply_adjoint", backward, x)):
        if result.shape != expected.shape:
            raise ValueError(
                f"A.{name} must return shape {tuple(expected.shape)} for a batch of "
                f"{_PROBE_COUNT}, got {tuple(result.shape)}"
            )
        if result.is_complex() and not expected.is_complex():
            raise ValueError(
                f"A.{name} must return real values with is_complex={operator.is_complex} and "
                f"real_signals={operator.real_signals}, got {result.dtype}"
            )
        if not result.isfinite().all():
            raise ValueError("A must be finite, but it returned NaN or infinity")

    x, y, forward, backward = (t.to("cpu", torch.complex128) for t in (x, y, forward, backward))
    left, right = torch.linalg.vecdot(forward, y), torch.linalg.vecdot(x, backward)
    if not is_complex_linear:
        left, right = left.real, right.real
    errors = (left - right).abs()
    if errors.max() > RELATIVE_TOLERANCE * max(forward.norm(), backward.norm()):
        worst = int(errors.argmax())
        raise ValueError(
            f"the adjoint of A fails the dot test: <A x, y> = {left[worst].item():.6g} must equal "
            f"<x, A.H y> = {right[worst].item():.6g} for random x and y; check its scale, complex "
            "conjugation and boundary handling, and the dtype that A declares"
        )
    operator.is_adjoint_verified = True


def sample_normal(size: int, template: Tensor, is_complex: bool, seed: int = 0) -> Tensor:
    """Return a fixed batch of normal vectors, in the precision and on the device of `template`."""
    parts = np.random.default_rng(seed).standard_normal((2, _PROBE_COUNT, size))
    real, imaginary = torch.from_numpy(parts).to(template)
    return torch.complex(real, imaginary) if is_complex else real

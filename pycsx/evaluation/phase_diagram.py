"""Empirical phase transitions of sparse recovery."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pycsx import solvers
from pycsx._core.arguments import NumPyArray, fill_masked, validate_integer
from pycsx._core.figures import Axes, Figure, create_figure
from pycsx._core.precision import use_full_precision
from pycsx._core.seeding import use_seed
from pycsx.evaluation import presentation
from pycsx.evaluation.methods import (
    MethodLike,
    as_signals,
    create_recovery,
    resolve_method,
    run_callable,
)
from pycsx.evaluation.metrics import compute_nmse
from pycsx.models import Method, MethodKind, Model, UnexplainedWarning
from pycsx.sensing import Matrix
from pycsx.solvers.algorithms.message_passing import compute_minimax_threshold
from pycsx.training import fit

_GRID = np.linspace(0.05, 0.95, 19)
_TRAINING_SIGNAL_COUNT = 2000


@dataclasses.dataclass
class PhaseTransition(presentation.Plottable):
    """The result of `phase_transition`.

    Attributes:
        deltas: The ratios of measurements to signal length.
        rhos: The ratios of nonzeros to measurements.
        success: The fraction of signals recovered, `[deltas, rhos]`.
    """

    deltas: NumPyArray
    rhos: NumPyArray
    success: NumPyArray

    @property
    def boundary(self) -> NumPyArray:
        """For each delta, the rho at which success ends: the area under its curve."""
        steps = (self.success[:, 1:] + self.success[:, :-1]) / 2 * np.diff(self.rhos)
        return self.success[:, 0] * self.rhos[0] + steps.sum(axis=1)  # type: ignore[no-any-return]

    @property
    def donoho_tanner(self) -> NumPyArray:
        """For each delta, the boundary of L1 minimization on long signals."""
        return np.array([compute_minimax_threshold(delta)[1] for delta in self.deltas.tolist()])

    def draw(self, axes: Axes) -> None:
        """Draw the success rates and both boundaries.

        Args:
            axes: The matplotlib axes to draw on.
        """
        cells = axes.pcolormesh(
            self.deltas, self.rhos, self.success.T, cmap="Blues", vmin=0, vmax=1
        )
        axes.plot(self.deltas, self.donoho_tanner, "C1", label="Donoho-Tanner")
        axes.plot(self.deltas, self.boundary, "k.", label="measured")
        axes.set(xlabel="measurements / length", ylabel="nonzeros / measurements")
        axes.legend(loc="upper left")
        axes.figure.colorbar(cells, label="fraction recovered")

    def _create_figure(self) -> Figure:
        figure, axes = create_figure()
        self.draw(axes)
        return figure


@use_full_precision
def phase_transition(
    method: MethodLike = "lasso",
    length: int = 200,
    deltas: npt.ArrayLike = _GRID,
    rhos: npt.ArrayLike = _GRID,
    trials: int = 20,
    *,
    threshold: float = 1e-4,
    seed: int = 0,
    epochs: int | None = None,
) -> PhaseTransition:
    """Measure the fraction of random sparse signals that a method recovers, over a grid.

    Matrices and nonzeros are Gaussian, and there is no noise. The problems at a grid point depend
    only on its sizes and on `seed`.

    Args:
        method: The registered name of a solver or recovery model, or a callable `method(A, y)` that
            maps NumPy arrays `[m, N]` and `[B, m]` to signals `[B, N]`. "lasso" runs with a very
            small `lam`, and "amp" with soft thresholds. A model is trained for each delta.
        length: The signal length N.
        deltas: Increasing values of `m / N`, in (0, 1].
        rhos: Increasing values of `nonzeros / m`, in (0, 1].
        trials: The number of signals at each grid point.
        threshold: The largest NMSE at which a signal counts as recovered.
        seed: Determines the matrices and signals.
        epochs: For a model, as for `fit`.

    Returns:
        The success rates.

    Raises:
        ValueError: If `method` is unknown or a codec, or another argument is out of range.

    Examples:
        >>> phase_transition("lasso", 100, deltas=[0.5], rhos=[0.1, 0.8], trials=5).success
        array([[1., 0.]])
    """
    resolved = resolve_method(method, MethodKind.SOLVER, MethodKind.RECOVERY)
    length, trials = validate_integer(length, "length"), validate_integer(trials, "trials")
    deltas, rhos = _validate_grid(deltas, "deltas"), _validate_grid(rhos, "rhos")
    seed = validate_integer(seed, "seed", 0)
    if not 0 < threshold < 1:
        raise ValueError(f"threshold must be above 0 and under 1, got {threshold}")
    success = []
    for delta in deltas:
        m = max(1, round(delta * length))
        A = np.random.default_rng([seed, m]).standard_normal((m, length)) / m**0.5
        nonzero_counts = [max(1, round(rho * m)) for rho in rhos]
        x = _sample_signals(trials, length, nonzero_counts, seed)
        with warnings.catch_warnings():  # failures are expected
            warnings.simplefilter("ignore", solvers.ConvergenceWarning)
            warnings.simplefilter("ignore", UnexplainedWarning)
            if not isinstance(resolved, Method):
                estimate = run_callable(resolved, A, x @ A.T)
            elif resolved.kind is MethodKind.SOLVER:
                estimate = _run_solver(resolved, A, x @ A.T)
            else:
                model = _train_model(resolved, A, nonzero_counts, seed, epochs)
                estimate = model(torch.from_numpy(x @ A.T)).detach()
        errors = compute_nmse(estimate.cpu(), torch.from_numpy(x))
        success.append((errors <= threshold).numpy().reshape(len(rhos), trials).mean(axis=1))
    return PhaseTransition(deltas, rhos, np.array(success))


def _run_solver(method: Method, A: NumPyArray, y: NumPyArray) -> Tensor:
    # The settings under which these two solvers follow the Donoho-Tanner curve.
    options: dict[str, dict[str, Any]] = {
        "lasso": {"lam": torch.from_numpy(1e-4 * np.abs(y @ A).max(axis=1))},
        "amp": {"denoiser": "soft", "tol": 1e-6, "max_iter": 1000},
    }
    result = method.resolve()(Matrix(A), torch.from_numpy(y), **options.get(method.name, {}))
    return as_signals(result, len(y), A.shape[1])


def _train_model(
    method: Method, A: NumPyArray, nonzero_counts: list[int], seed: int, epochs: int | None
) -> Model:
    count = max(_TRAINING_SIGNAL_COUNT, 4 * len(A)) // len(nonzero_counts) + 1
    x = _sample_signals(count, A.shape[1], nonzero_counts, seed + 1)
    with use_seed(seed):
        model = create_recovery(method, Matrix(A))
        fit(model, x, epochs=epochs, calibration=0, seed=seed)
    return model


def _validate_grid(grid: npt.ArrayLike, name: str) -> NumPyArray:
    values = np.array(fill_masked(np.asanyarray(grid)), dtype=float, ndmin=1)
    is_increasing = values.ndim == 1 and len(values) and (np.diff(values, prepend=0) > 0).all()
    if not is_increasing or values[-1] > 1:
        raise ValueError(f"{name} must be increasing numbers above 0 and at most 1, got {grid!r}")
    return values


def _sample_signals(count: int, length: int, nonzero_counts: list[int], seed: int) -> NumPyArray:
    """Draw `count` signals for each number of nonzeros."""
    batches = []
    for nonzero_count in nonzero_counts:
        random = np.random.default_rng([seed, length, nonzero_count])
        values = random.standard_normal((count, length)) * (np.arange(length) < nonzero_count)
        batches.append(random.permuted(values, axis=1))
    return np.concatenate(batches)

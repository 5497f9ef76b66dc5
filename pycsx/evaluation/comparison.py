"""Comparison of methods on a user's signals."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pycsx import sensing
from pycsx._core.arguments import (
    Array,
    as_tensor,
    check_finite_matrix,
    check_finite_signals,
    validate_integer,
)
from pycsx._core.noise import add_noise
from pycsx._core.precision import use_full_precision
from pycsx._core.seeding import use_seed
from pycsx.evaluation import metrics, timing
from pycsx.evaluation.basis_selection import select_basis
from pycsx.evaluation.methods import (
    RECOVERING_KINDS,
    Methods,
    Problem,
    label_methods,
    prepare_method,
    record_warnings,
    resolve_method,
    validate_ratios,
)
from pycsx.evaluation.presentation import describe_error
from pycsx.evaluation.report import Evaluation, Score
from pycsx.models import CodecModel, Method, MethodKind, Model, Recovery, list_methods
from pycsx.training.splits import as_group_labels, split_holdout

DEFAULT_METHODS = ("lasso", "vamp", "linear-mmse", "refiner", "pca", "deepcodec", "codec")
_TEST_FRACTION, _MAX_TEST_SIGNALS = 0.2, 2000
_MIN_TRAINING_SIGNALS, _MIN_SIGNALS_PER_MEASUREMENT = 100, 4
_MAX_SIGNAL_SIZE = 16_384
_DEFAULT_RATIOS = (4, 8)
_TIMING_SECONDS = 0.02


class _Trial(NamedTuple):
    ratio: float
    measurement_count: int
    name: str
    method: Method | Callable[..., Any]


@use_full_precision
def evaluate(
    x: Array,
    ratios: float | Sequence[float] | None = None,
    methods: Methods | None = None,
    *,
    A: object = None,
    snr_db: float | None = None,
    groups: npt.ArrayLike | None = None,
    basis: str | None = None,
    epochs: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Evaluation:
    """Train methods on some of the signals, and score all of them on the same held-out ones.

    Codecs take their own measurements, quantized to 12 bits. The other methods share one operator.
    A method that raises gets a score with an `error`, and the others still run.

    Args:
        x: Real signals `[count, N]`, or patches `[count, rows, columns]` or
            `[count, channels, rows, columns]`, of up to 16,384 values.
        ratios: The numbers of samples per measurement to try. Default: 4 and 8, or that of `A`.
        methods: One method, several, or a mapping from labels to methods. A method is a registered
            name, "all", a `Recovery` or `CodecModel` class or instance, or a callable
            `method(A, y)` that maps the matrix `[m, N]` and a batch `[B, m]` to signals `[B, N]`.
            If the callable has a `fit` method, `fit(A, training_signals)` is called first. An
            instance is scored once, with its own measurements; if it is untrained, a copy is
            trained.
        A: The shared operator, in any form that the solvers take. Default: a Gaussian matrix for
            each ratio.
        snr_db: The ratio in dB of the measurements' mean power to that of added white noise.
            Recovery models also train with it. Default: no noise.
        groups: A label for each signal. No group is both trained and tested on.
        basis: The basis of the sparse methods: "identity", "dct" or a wavelet's name. Default: the
            one in which the LASSO best recovers a sample of the training signals.
        epochs: As for `fit`.
        seed: Determines the split, the matrices and the training.
        progress: Whether training shows progress bars.

    Returns:
        A score for each method and ratio.

    Raises:
        TypeError: If `x` is complex.
        ValueError: If `x` has the wrong shape, is not finite or has too few signals to train on,
            or a ratio or method is invalid, or `A` does not fit `x` or comes with `ratios`.
        Exception: What the first method raised, if every method did.

    Examples:
        >>> x = torch.randn(500, 3) @ torch.randn(3, 32)
        >>> least_squares = lambda A, y: y @ torch.linalg.pinv(A).T
        >>> result = evaluate(x, [8], {"PCA": "pca", "least squares": least_squares})
        >>> {score.method: score.success for score in result.scores}
        {'PCA': 1.0, 'least squares': 0.0}
    """
    signals, seed = _validate_signals(as_tensor(x, "x")), validate_integer(seed, "seed", 0)
    shape, length = tuple(signals.shape[1:]), signals[0].numel()
    if snr_db is not None and not math.isfinite(snr_db):
        raise ValueError(f"snr_db must be a finite number or None, got {snr_db}")
    operators = _create_operators(A, ratios, signals, seed)
    trials = _list_trials(methods, operators, length)
    if basis is not None and (basis := basis.lower()) != "identity":
        sensing.as_basis(basis, shape)
    test_fraction = min(_TEST_FRACTION, _MAX_TEST_SIGNALS / len(signals))
    training_indices, test_indices = split_holdout(len(signals), test_fraction, groups, seed)
    training, test = signals[training_indices], signals[test_indices]
    if not len(test := test[test.flatten(1).any(dim=1)]):
        raise ValueError("x must have signals that are not all zero, got none among those held out")
    if groups is not None:
        groups = as_group_labels(len(signals), groups)[training_indices.numpy()]
    _check_training_size(trials, length, len(training), groups)
    if basis is None and any(
        isinstance(trial.method, Method) and trial.method.accepts_option("basis")
        for trial in trials
    ):
        basis = select_basis(training, list(operators.values()), snr_db, seed)
    fit_options = {"epochs": epochs, "groups": groups, "seed": seed, "progress": progress}
    scores, errors = [], []
    for trial in trials:
        problem = Problem(
            A=operators.get(trial.ratio) or next(iter(operators.values())),
            ratio=trial.ratio,
            basis=None if basis == "identity" else basis,
            training_signals=training,
            snr_db=snr_db,
            fit_options=fit_options,
            uses_numpy=isinstance(x, np.ndarray),
        )
        try:
            with use_seed(seed):
                scores.append(_score_trial(trial, problem, test, seed))
        except Exception as error:
            errors.append(error)
            description = describe_error(error)
            scores.append(
                Score(trial.name, trial.ratio, trial.measurement_count, error=description)
            )
    if len(errors) == len(trials):
        raise errors[0]
    return Evaluation(scores, basis, len(training), len(test))


def _validate_signals(x: Tensor) -> Tensor:
    """Return `x` in float32, unless that would lose its detail or overflow its squares."""
    if x.dim() not in (2, 3, 4) or len(x) < 2 or not 2 <= x.shape[1:].numel() <= _MAX_SIGNAL_SIZE:
        raise ValueError(
            f"x must have shape (signals, N) or (signals, [channels,] rows, columns), with 2 or "
            f"more signals of 2 to {_MAX_SIGNAL_SIZE} values, got {tuple(x.shape)}; cut long ones "
            "into frames"
        )
    if x.is_complex():
        raise TypeError(f"x must be real, got {x.dtype}")
    x = x.detach().double()
    check_finite_signals(x, "x")
    std, mean = torch.std_mean(x)
    return x.float() if 1e-12 < std < 1e12 and mean.abs() < 1e3 * std else x


def _create_operators(
    A: object, ratios: Any, signals: Tensor, seed: int
) -> dict[float, sensing.Operator]:
    """Return the shared operator for each ratio."""
    shape, length = tuple(signals.shape[1:]), signals[0].numel()
    if A is None:
        return {
            ratio: sensing.Matrix(
                sensing.Gaussian(math.ceil(length / ratio), length, seed).matrix.to(signals), shape
            )
            for ratio in validate_ratios(_DEFAULT_RATIOS if ratios is None else ratios, length)
        }
    if ratios is not None:
        raise ValueError(f"`ratios` must be omitted with an operator, which fixes it, got {ratios}")
    operator = sensing.as_operator(A)
    if operator.shape[1] != length:
        raise ValueError(
            f"A must take the {length} values of signals of shape {shape}, got A of shape "
            f"{operator.shape}"
        )
    if (matrix := operator.get_matrix()) is not None:
        check_finite_matrix(matrix)
    operator = sensing.as_operator(operator, shape) if len(shape) > 1 else operator
    return {length / operator.shape[0]: operator.to(signals.device)}


def _list_trials(
    methods: Methods | None, operators: dict[float, sensing.Operator], length: int
) -> list[_Trial]:
    labeled = label_methods(DEFAULT_METHODS if methods is None else methods)
    resolved = {name: resolve_method(method, *RECOVERING_KINDS) for name, method in labeled.items()}
    trials = []
    for ratio, A in operators.items():
        for name, method in resolved.items():
            is_codec = isinstance(method, Method) and method.kind is MethodKind.CODEC
            needs_whole_ratio = is_codec and method.resolve().accepts_any_length  # type: ignore[union-attr]
            is_omitted = methods is None and needs_whole_ratio and not ratio.is_integer()
            if not (is_omitted or isinstance(method, Model)):
                trials.append(_Trial(ratio, A.shape[0], name, method))
    for name, method in resolved.items():
        if isinstance(method, Model):
            measurement_count = _count_measurements(method, length)
            trials.append(_Trial(length / measurement_count, measurement_count, name, method))
    return trials


def _count_measurements(model: Any, length: int) -> int:
    if isinstance(model, Recovery):
        return model.A.shape[0]
    if not isinstance(model, CodecModel):
        raise TypeError(f"a model must be a Recovery or a CodecModel, got {type(model).__name__}")
    if not model.accepts_any_length:
        return model.measurements
    return math.ceil(length / int(np.prod(model.get_config()["ratio"])))


def _needs_training(method: object) -> bool:
    if isinstance(method, Model):
        return not method.fitted
    return isinstance(method, Method) and method.kind is not MethodKind.SOLVER


def _check_training_size(
    trials: list[_Trial], length: int, count: int, groups: npt.ArrayLike | None
) -> None:
    ratios = [trial.ratio for trial in trials if _needs_training(trial.method)]
    if not ratios:
        return
    solvers = ", ".join(method.name for method in list_methods(MethodKind.SOLVER))
    advice = f"give more, or only methods that need no training ({solvers})"
    measurement_count = math.ceil(length / min(ratios))
    min_count = max(_MIN_TRAINING_SIGNALS, _MIN_SIGNALS_PER_MEASUREMENT * measurement_count)
    if count < min_count:
        raise ValueError(
            f"x has too few signals to train on: ratio {min(ratios):g} needs {min_count}, and "
            f"{count} remain after the test split; {advice}"
        )
    if groups is not None and len(np.unique(groups)) < 2:
        raise ValueError(f"groups must number 3 or more, to train, validate and test; {advice}")


def _score_trial(trial: _Trial, problem: Problem, test: Tensor, seed: int) -> Score:
    start = time.perf_counter()
    measure, recover = prepare_method(trial.method, problem)
    training_seconds = time.perf_counter() - start
    estimate = test

    def recover_test_signals() -> None:
        nonlocal estimate
        estimate = recover(y)

    # A user's callable may solve by gradient descent.
    needs_gradients = not isinstance(trial.method, Method | Model)
    with torch.set_grad_enabled(needs_gradients), record_warnings() as messages:
        y = add_noise(measure(test), problem.snr_db, torch.Generator().manual_seed(seed))
        durations = timing.sample_durations(recover_test_signals, _TIMING_SECONDS, test.device)
    return Score(
        trial.name,
        trial.ratio,
        y[0].numel(),
        **metrics.compute_metrics(estimate.cpu(), test.cpu()),  # type: ignore[arg-type]
        seconds_per_signal=min(durations) / len(test),
        training_seconds=training_seconds,
        warnings=messages,
    )

"""Confidence intervals for recovered signals. docs/intervals.md states each method's guarantee."""

from pycsx.uq.conformal.calibration import Calibration
from pycsx.uq.conformal.calibration_fitting import calibrate
from pycsx.uq.conformal.scores import ErrorLaw, signals_needed
from pycsx.uq.debiased.asymptotic_intervals import ErrorSplit, asymptotic, debias, split_error
from pycsx.uq.debiased.lasso import DebiasedLasso, debiased_lasso, noise_level
from pycsx.uq.groups import Coverage
from pycsx.uq.holdout import estimate_intervals
from pycsx.uq.intervals import Intervals, IntervalWarning
from pycsx.uq.plots import plot_band, plot_coverage, plot_qq

__all__ = [
    "Calibration",
    "Coverage",
    "DebiasedLasso",
    "ErrorLaw",
    "ErrorSplit",
    "IntervalWarning",
    "Intervals",
    "asymptotic",
    "calibrate",
    "debias",
    "debiased_lasso",
    "estimate_intervals",
    "noise_level",
    "plot_band",
    "plot_coverage",
    "plot_qq",
    "signals_needed",
    "split_error",
]

"""Training of the models in `pycsx.models`."""

from pycsx.training.checkpoint import History
from pycsx.training.loop import TrainingInterrupted, fit

__all__ = ["History", "TrainingInterrupted", "fit"]

"""The state of a training run, and its file."""

import dataclasses
import time
from pathlib import Path

import torch
from torch import Tensor

from pycsx._core import archive
from pycsx._core.files import PathLike, check_output
from pycsx.models import Model

_FORMAT_VERSION = 1
_MAX_WRITE_TIME_FRACTION = 0.05


@dataclasses.dataclass
class History:
    """The record of a `fit`. A validation loss of 1 is as bad as predicting the mean.

    Attributes:
        validation_indices: The signals of `x` that were held out for model selection.
        calibration_indices: The signals of `x` that were held out for the intervals.
        training_loss: The mean loss in each epoch.
        validation_loss: The loss before training, and after each epoch.
        best_epoch: The index in `validation_loss` of the weights that the model ends with.
    """

    validation_indices: list[int]
    calibration_indices: list[int]
    training_loss: list[float] = dataclasses.field(default_factory=list)
    validation_loss: list[float] = dataclasses.field(default_factory=list)
    best_epoch: int = 0

    def __repr__(self) -> str:
        best = self.validation_loss[self.best_epoch]
        return f"History({len(self.training_loss)} epochs, best {self.best_epoch}, loss {best:.4g})"


@dataclasses.dataclass
class TrainingState:
    """Everything that a checkpoint holds."""

    model: Model
    optimizer: torch.optim.Optimizer
    history: History
    best_weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def record_validation_loss(self, loss: float) -> None:
        """Append the loss of the current weights, and copy them if it is the lowest."""
        losses = self.history.validation_loss
        losses.append(loss)
        if not self.best_weights or loss < losses[self.history.best_epoch]:
            self.best_weights = copy_weights(self.model)
            self.history.best_epoch = len(losses) - 1


def copy_weights(model: Model) -> dict[str, Tensor]:
    """Return a `state_dict` that shares no memory with `model`."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


class Checkpoint:
    """A run's file. `identity` is a digest of the data and settings that the run depends on."""

    def __init__(self, path: PathLike, identity: str) -> None:
        check_output(path)
        self.path, self.identity, self.next_write_time = Path(path), identity, 0.0

    def restore(self, state: TrainingState) -> None:
        """Load the file into `state`, if it exists."""
        if not self.path.exists():
            return
        header, tensors = archive.read_archive(self.path, "checkpoint", _FORMAT_VERSION)
        if header["identity"] != self.identity:
            raise ValueError(
                f"checkpoint {self.path} is from a run with another model, data or settings; "
                "repeat those, delete it, or name another file"
            )
        sections: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            section, name = key.split("/", 1)
            sections.setdefault(section, {})[name] = tensor
        state.model.load_state_dict(sections.pop("model"))
        state.best_weights, state.history = sections.pop("best"), History(**header["history"])
        state.model.metadata |= header["metadata"]
        moments = {int(index): section for index, section in sections.items()}
        state.optimizer.load_state_dict(state.optimizer.state_dict() | {"state": moments})

    def write(self, state: TrainingState, force: bool) -> None:
        """Write `state`. Unless `force` is set, skip writes that would slow training by over 5%."""
        if (start := time.monotonic()) < self.next_write_time and not force:
            return
        sections = {"model": state.model.state_dict(), "best": state.best_weights}
        sections |= state.optimizer.state_dict()["state"]
        tensors = {
            f"{section}/{name}": tensor
            for section, entries in sections.items()
            for name, tensor in entries.items()
        }
        header = {
            "identity": self.identity,
            "history": vars(state.history),
            "metadata": state.model.metadata,
        }
        archive.write_archive(self.path, "checkpoint", _FORMAT_VERSION, header, tensors)
        self.next_write_time = start + (time.monotonic() - start) / _MAX_WRITE_TIME_FRACTION

"""The training loop."""

import dataclasses
import functools
import math

import numpy as np
import numpy.typing as npt
import rich.console
import rich.progress
import torch
from torch import Tensor

from pycsx import uq
from pycsx._core import archive
from pycsx._core.arguments import Array, as_tensor, validate_integer
from pycsx._core.files import PathLike
from pycsx._core.precision import use_full_precision
from pycsx._core.warn import emit_warning
from pycsx.models import Model
from pycsx.training.checkpoint import Checkpoint, History, TrainingState, copy_weights
from pycsx.training.distributed import ProcessGroup
from pycsx.training.objective import Dataset, Objective
from pycsx.training.splits import Split, split_dataset

_MAX_DEFAULT_EPOCHS = 500
_DIVERGENCE_FACTOR = 5  # times the best loss
_NEGLIGIBLE_LOSS = 1e-3
_WARMUP_FRACTION = 0.1


class TrainingInterrupted(KeyboardInterrupt):
    """Raised by `fit` on Ctrl-C, after it has given the model its best weights so far.

    The model is in evaluation mode, and can be used and saved.

    Attributes:
        history: The record of the completed epochs.
    """

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self.history = history


@torch.enable_grad()
@use_full_precision
def fit(
    model: Model,
    x: Array,
    *,
    y: Array | None = None,
    snr_db: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    validation: float = 0.1,
    calibration: int | None = None,
    groups: npt.ArrayLike | None = None,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> History:
    """Train a model in place, and leave it in evaluation mode with its best weights.

    A second call fine-tunes a network, and refits a model without parameters, such as `PCA`, from
    scratch. Under torchrun, each process takes a shard of every batch.

    Args:
        model: The model to train.
        x: The training signals, `[count, ...]`, in any units.
        y: For a `Recovery`, their measurements `[count, m]`. Default: simulated with `model.A`.
        snr_db: The signal-to-noise ratio of simulated measurements. Default: no noise.
        epochs: The number of passes over the signals. Default: `model.default_steps` steps, and at
            most 500 passes.
        batch_size: Signals per step. Default: `model.default_batch_size`.
        learning_rate: The peak of the schedule. Default: `model.default_learning_rate`.
        validation: The fraction of `x` held out to select the best weights, in [0, 1).
        calibration: For a `Recovery`, the number of signals held out to calibrate
            `model.intervals`. Default: a tenth, from 100 to 500, and at most a quarter.
        groups: A label for each signal, such as its patient. Each group stays in one part of the
            split.
        seed: Determines the split, the noise and the order of the batches.
        checkpoint: A file that is kept up to date. The same call resumes from it, with the same
            result.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The losses and the held-out indices.

    Raises:
        TypeError: If `model` is not a `Model`, or `x` is complex and the model is real.
        ValueError: If `x` or `y` is not finite or does not match the model, an option is out of
            range, or `checkpoint` is from another run.
        TrainingInterrupted: On Ctrl-C, once the model is usable.

    Examples:
        >>> from pycsx.models import DeepCodec
        >>> history = fit(DeepCodec(ratio=4), torch.randn(200, 64).cumsum(dim=1), epochs=5)
        >>> history.validation_loss[-1] < history.validation_loss[0]
        True
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a pycsx.models.Model, got {type(model).__name__}")
    batch_size = model.default_batch_size if batch_size is None else batch_size
    batch_size, seed = validate_integer(batch_size, "batch_size"), validate_integer(seed, "seed", 0)
    peak_rate = model.default_learning_rate if learning_rate is None else float(learning_rate)
    if not 0 < peak_rate < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {learning_rate}")
    if not 0 <= validation < 1:
        raise ValueError(f"validation must be at least 0 and under 1, got {validation}")
    dataset = Dataset(model, as_tensor(x, "x"), None if y is None else as_tensor(y, "y"), snr_db)
    if model.get_calibration_operator() is None:
        if calibration:
            raise ValueError(f"calibration must be 0 for this model, got {calibration}")
        calibration = 0
    split = split_dataset(len(dataset.x), validation, calibration, groups, seed)
    batch_count = math.ceil(len(split.training) / batch_size)
    if epochs is None:
        epochs = min(_MAX_DEFAULT_EPOCHS, math.ceil(model.default_steps / batch_count))
    epochs = validate_integer(epochs, "epochs") * any(p.requires_grad for p in model.parameters())

    @functools.cache
    def compute_identity() -> str:
        settings = [model.describe(), epochs, batch_size, peak_rate, seed, snr_db]
        tensors = {"x": dataset.x, "training": split.training, "held": split.validation}
        tensors |= model.get_fixed_tensors() | ({} if dataset.y is None else {"y": dataset.y})
        return archive.compute_digest({type(model).__name__: settings}, tensors)

    group = ProcessGroup(model.device)
    group.check_same_arguments(compute_identity)
    group.broadcast_from_rank_zero(model.parameters())
    file = None if checkpoint is None else Checkpoint(checkpoint, compute_identity())
    trainer = _Trainer(model, dataset, split, group, epochs, batch_count, peak_rate, seed)
    state = trainer.create_state(file)
    try:
        try:
            trainer.run_epochs(state, file, progress)
        finally:
            model.is_fitting = False
            model.load_state_dict(state.best_weights)
            model.eval().zero_grad()
            trainer.calibrate_model(is_required=bool(calibration))
    except KeyboardInterrupt:
        raise TrainingInterrupted(state.history) from None
    _warn_if_unsuccessful(state.history)
    return state.history


@dataclasses.dataclass
class _Trainer:
    model: Model
    dataset: Dataset
    split: Split
    group: ProcessGroup
    epochs: int
    batch_count: int
    peak_rate: float
    seed: int

    def __post_init__(self) -> None:
        self.objective = Objective(self.dataset, self.split.training, self.group)
        has_validation = len(self.split.validation) > 0
        self.scored_indices = self.split.validation if has_validation else self.split.training

    def create_state(self, file: Checkpoint | None) -> TrainingState:
        """Resume from `file` or initialize the model. On failure, restore the model."""
        model = self.model
        history = History(self.split.validation.tolist(), self.split.calibration.tolist())
        weights = copy_weights(model)
        metadata = dict(model.metadata)
        calibration = model.calibration
        try:
            model.prepare_fit(self.dataset.x)
            state = TrainingState(model, model.create_optimizer(), history)
            if file:
                file.restore(state)
            if not model.fitted or next(model.parameters(), None) is None:
                self._initialize_model()
            if not state.best_weights:
                state.record_validation_loss(self._compute_validation_loss())
        except BaseException:
            model.load_state_dict(weights)
            model.metadata, model.calibration = metadata, calibration
            raise
        return state

    def run_epochs(self, state: TrainingState, file: Checkpoint | None, progress: bool) -> None:
        is_rank_zero, first_epoch = self.group.rank == 0, len(state.history.training_loss)
        self.model.is_fitting = True
        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(
            console=console, disable=not (progress and is_rank_zero)
        ) as bar:
            task = bar.add_task("Training", total=self.epochs, completed=first_epoch)
            for epoch in range(first_epoch, self.epochs):
                random, losses = np.random.default_rng([self.seed, epoch]), []
                order = self.split.training[random.permutation(len(self.split.training))]
                self.model.train()
                for index, batch in enumerate(order.tensor_split(self.batch_count)):
                    elapsed = (epoch + (index + 0.5) / self.batch_count) / self.epochs
                    loss = self.objective.compute_training_loss(batch, int(random.integers(2**32)))
                    self._update_weights(
                        state, loss, self.peak_rate * _compute_rate_factor(elapsed)
                    )
                    losses.append(loss.detach())
                    bar.advance(task, 1 / self.batch_count)
                buffers = (buffer for buffer in self.model.buffers() if buffer.is_floating_point())
                self.group.broadcast_from_rank_zero(buffers)
                score = self._compute_validation_loss()
                state.history.training_loss.append(float(torch.stack(losses).mean()))
                state.record_validation_loss(score)
                bar.update(task, completed=epoch + 1, description=f"Training, loss {score:.3g}")
                if file and is_rank_zero:
                    file.write(state, force=epoch + 1 == self.epochs)

    @torch.no_grad()
    def calibrate_model(self, is_required: bool) -> None:
        model, indices = self.model, self.split.calibration
        model.fit_residual_threshold(self.dataset.sample(self.scored_indices, self.seed + 1)[1])
        if is_required or len(indices) >= uq.signals_needed(0.95):
            x, y = self.dataset.sample(indices, self.seed + 2)
            model.calibration = uq.calibrate(model, model.get_calibration_operator(), x, y)

    @torch.no_grad()
    def _initialize_model(self) -> None:
        x, y = self.dataset.sample(self.split.training, self.seed)
        self.model.initialize(x, y)
        self.group.broadcast_from_rank_zero(self.model.state_dict().values())
        if x.dim() == 2 and not x.is_complex():
            # Telemetry needs these to cut a stream into frames and to detect other units.
            stds, means = torch.std_mean(x, dim=1, correction=0)
            self.model.metadata |= {
                "frame": x.shape[1],
                "level": float(means.double().mean()),
                "spread": float(stds[stds > 0].median().nan_to_num(1)),
            }

    def _compute_validation_loss(self) -> float:
        return self.objective.compute_validation_loss(self.scored_indices)

    def _update_weights(self, state: TrainingState, loss: Tensor, rate: float) -> None:
        for parameter_group in state.optimizer.param_groups:
            parameter_group["lr"] = rate * parameter_group.get("lr_scale", 1)
        state.optimizer.zero_grad()
        loss.backward()
        self.group.sum_gradients(self.model.parameters())
        state.optimizer.step()


def _compute_rate_factor(elapsed: float) -> float:
    """A linear warmup and then a cosine decay, for the fraction `elapsed` of all steps."""
    decay = (elapsed - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)
    return min(elapsed / _WARMUP_FRACTION, math.cos(math.pi / 2 * decay) ** 2)


def _warn_if_unsuccessful(history: History) -> None:
    best, last = history.validation_loss[history.best_epoch], history.validation_loss[-1]
    if not last < max(_DIVERGENCE_FACTOR * best, _NEGLIGIBLE_LOSS):
        message = (
            f"training diverged to a loss of {last:.3g}, so the model keeps its weights from epoch "
            f"{history.best_epoch} (loss {best:.3g}); lower learning_rate"
        )
        emit_warning(UserWarning(message))
    elif not best < 1:
        message = (
            f"the trained model does worse than guessing the mean (loss {best:.3g}); it does not "
            "suit these signals or this matrix"
        )
        emit_warning(UserWarning(message))

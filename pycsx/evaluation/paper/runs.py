"""Trains each method on the paper's signals and scores it, once for all tables and figures."""

import dataclasses
import functools
import importlib.metadata
import json
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pycsx import models, sensing, solvers
from pycsx._core.arguments import Device, NumPyArray
from pycsx._core.files import atomic_write
from pycsx._core.seeding import use_seed
from pycsx.evaluation.methods import record_warnings
from pycsx.evaluation.metrics import SUCCESS_NMSE, compute_nmse, make_quantizing_encoder
from pycsx.evaluation.paper import signals
from pycsx.evaluation.paper.signals import LENGTH
from pycsx.training import fit

type Metrics = dict[str, Any]

_RECOVERY_MODELS: dict[str, Callable[[sensing.Operator], models.Recovery]] = {
    "LinearMMSE": models.LinearMMSE,
    "SDA": models.SDA,
    "DeepInverse-adjoint": functools.partial(models.DeepInverse, first_step="adjoint"),
    "DeepInverse": models.DeepInverse,
    "Refiner": models.Refiner,
}
_CODECS: dict[str, type[models.CodecModel]] = {
    "PCA": models.PCA,
    "DeepCodec": models.DeepCodec,
    "Codec": models.Codec,
}
METHODS = ("LASSO", *_RECOVERY_MODELS, *_CODECS)
COLORS = dict(zip(METHODS, (f"C{index}" for index in (7, 9, 5, 6, 4, 2, 0, 1, 3)), strict=True))

# By method, non-zeros and measurements. All others train with their defaults.
_EPOCHS = {
    ("DeepCodec", 64, 64): 200,
    ("DeepCodec", 143, 128): 10,
    ("DeepCodec", 257, 256): 5,
    **{("Codec", 34, m): 1 for m in (64, 128, 256)},
    **{("DeepCodec", 34, m): 5 for m in (64, 128, 256)},
}
_LASSO_SIGNAL_COUNT, _CURVE_SIGNAL_COUNT = 1000, 250
_QUICK_IMAGE_COUNTS = {"train": 200, "test": 4}


@dataclasses.dataclass
class Runs:
    """The settings of a reproduction, and its runs, which are cached as JSON files."""

    data: Path | None
    output_directory: Path
    methods: tuple[str, ...]
    quick: bool
    device: Device
    progress: bool

    @functools.cached_property
    def images(self) -> dict[str, NumPyArray]:
        assert self.data is not None
        return {
            split: signals.load_images(self.data, split)[: count if self.quick else None]
            for split, count in _QUICK_IMAGE_COUNTS.items()
        }

    def get_row_metrics(self, method: str, row: signals.Row) -> Metrics:
        m = row.learned_measurements if method in _CODECS else row.random_measurements
        return self.get_metrics(method, row.nonzeros, m)

    def get_metrics(self, method: str, nonzeros: int, m: int) -> Metrics:
        """Return the metrics of one run, from its file if it has run on the same images."""
        path = self.output_directory / "runs" / f"{method}-k{nonzeros}-m{m}-{self._cache_key}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            text = json.dumps(self._run_method(method, nonzeros, m))
            with atomic_write(path) as file:
                file.write(text.encode())
        return json.loads(path.read_text())  # type: ignore[no-any-return]

    @functools.cached_property
    def _cache_key(self) -> str:
        checksum = zlib.crc32(f"{importlib.metadata.version('pycsx')} {self.quick}".encode())
        for images in self.images.values():
            checksum = zlib.crc32(images.tobytes(), checksum)
        return f"{checksum:08x}"

    def _run_method(self, method: str, nonzeros: int, m: int) -> Metrics:
        test = signals.make_signals(self.images["test"], nonzeros).to(self.device)
        A = sensing.Gaussian(m, LENGTH).to(self.device)
        metrics: Metrics
        if method == "LASSO":
            test = test[:_LASSO_SIGNAL_COUNT]
            metrics, estimate = {}, _solve_oracle_lasso(A, test)
        else:
            train = signals.make_signals(self.images["train"], nonzeros).to(self.device)
            epochs = 1 if self.quick else _EPOCHS.get((method, nonzeros, m))
            with use_seed(0), record_warnings():
                metrics, estimate = self._train_and_test(method, A, train, test, epochs)
        errors = compute_nmse(estimate, test)
        return metrics | {
            "nmse": errors.mean().item(),
            "success": (errors <= SUCCESS_NMSE).double().mean().item(),
            "test_signals": len(test),
            "example": estimate[0].tolist(),
        }

    def _train_and_test(
        self, method: str, A: sensing.Operator, train: Tensor, test: Tensor, epochs: int | None
    ) -> tuple[Metrics, Tensor]:
        model: models.Model
        if method in _CODECS:
            model = _CODECS[method].from_signal_shape((LENGTH,), LENGTH // A.shape[0], A.shape[0])
        else:
            model = _RECOVERY_MODELS[method](A)
        curve = _record_learning_curve(
            model.to(self.device), test[:_CURVE_SIGNAL_COUNT], len(train)
        )
        start = time.process_time()
        history = fit(model, train, epochs=epochs, calibration=0, progress=self.progress)
        metrics = {
            "cpu_minutes": (time.process_time() - start) / 60,
            "epochs": len(history.training_loss),
            "validation_loss": history.validation_loss,
            "weights": sum(parameter.numel() for parameter in model.parameters()),
            "curve": curve,
        }
        with torch.no_grad():
            if isinstance(model, models.CodecModel):
                return metrics, model.decode(make_quantizing_encoder(model, train)(test))
            return metrics, model(A(test))


def _solve_oracle_lasso(A: sensing.Operator, x: Tensor) -> Tensor:
    """For each signal, the best of the LASSO's solutions along a path of 30 values of lam."""
    with record_warnings():  # the smallest values of lam may not converge
        path: Tensor = solvers.lasso_path(
            A, A(x), count=30, depth=1e-5, basis=signals.create_haar_basis()
        ).x
    best_steps = torch.stack([compute_nmse(step, x) for step in path]).argmin(dim=0)
    return path[best_steps, torch.arange(len(x), device=x.device)]


def _record_learning_curve(
    model: models.Model, x: Tensor, epoch_size: int
) -> list[tuple[float, float]]:
    """Return a list to which training appends (epoch, NMSE), at geometrically spaced steps."""
    curve: list[tuple[float, float]] = []
    create_optimizer, step_count, next_step = model.create_optimizer, 0, 2

    def on_step(*_: object) -> None:
        nonlocal step_count, next_step
        if (step_count := step_count + 1) == next_step:
            with torch.no_grad():
                error = compute_nmse(model.eval()(model.create_input(x)), x).mean().item()
            curve.append((step_count * model.default_batch_size / epoch_size, error))
            next_step += next_step // 2
            model.train()

    def create_hooked_optimizer() -> torch.optim.Optimizer:
        optimizer = create_optimizer()
        optimizer.register_step_post_hook(on_step)
        return optimizer

    model.create_optimizer = create_hooked_optimizer  # type: ignore[method-assign]
    return curve

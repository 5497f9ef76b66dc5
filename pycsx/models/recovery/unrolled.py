"""An unrolled network for images: convolutional denoisers alternate with data steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pycsx._core.arguments import validate_integer
from pycsx._core.precision import use_full_conv_precision, use_full_precision
from pycsx.models.layers.denoiser import Denoiser, compute_image_gradients
from pycsx.models.layers.mixed_precision import select_compute_dtype
from pycsx.models.recovery.base import Recovery
from pycsx.ops.matmul import matmul
from pycsx.sensing import DCTBasis, Matrix, Operator, as_operator
from pycsx.sensing.blocks import join_blocks, split_blocks

_CHUNK_PIXEL_COUNT = 1 << 17  # keeps a denoiser's features in cache
_MAX_STAGES = 256
_MAX_GRAD_NORM = 0.05  # about the typical norm of the gradient
_PADDING_PROBABILITY = 0.05  # that a training batch gets the zero margin of a padded image


@dataclasses.dataclass
class _DataStep:
    measure: Callable[[Tensor], Tensor]
    backproject: Callable[[Tensor], Tensor]

    @staticmethod
    def from_matrices(matrix: Tensor, gain: Tensor) -> _DataStep:
        return _DataStep(
            lambda x: matmul(x.to(matrix.dtype), matrix.mT),
            lambda residual: matmul(residual.to(gain.dtype), gain),
        )


class Unrolled(Recovery):
    """Recovers real or complex images from any operator whose signals have two axes.

    The network has no biases, so scaling `y` scales the result. Calling the model before it is
    trained raises `ValueError`.

    Args:
        A: The measurement operator.
        shape: The `(height, width)` of the image or block that `A` measures. Default: that of `A`.
        blocks: Whether `A` measures each block of a larger image. `model(y)` then takes
            `[..., rows, columns, m]`, and denoises across the borders of the blocks.
        learn_matrix: Whether to replace the values of the real matrix `A` by trained ones, which
            `model.A.matrix` then holds.
        stages: The number of denoisers, at most 256.
        channels: The number of feature channels of a denoiser.

    Raises:
        ValueError: If the signals of `A` are not two-dimensional, or `learn_matrix` is set and `A`
            is not a real matrix with `m <= N`.

    Examples:
        >>> import pycsx
        >>> model = Unrolled(pycsx.sensing.Gaussian(16, (8, 8)), blocks=True, stages=2, channels=8)
        >>> _ = pycsx.fit(model, torch.randn(20, 16, 16).cumsum(dim=1), epochs=1)
        >>> model(model.measure(torch.rand(1, 24, 40))).shape
        torch.Size([1, 24, 40])
    """

    default_learning_rate = 2e-3
    default_steps = 12_000
    default_batch_size = 4
    energy_floor = math.inf
    requires_images = True
    max_program_batch, max_guarded_bytes = math.inf, 1 << 26

    spectrum: Tensor
    noise: Tensor
    gain: Tensor  # the data step: a matrix [m, N], or a scalar factor on the adjoint

    def __init__(
        self,
        A: object,
        shape: Sequence[int] | None = None,
        *,
        blocks: bool = False,
        learn_matrix: bool = False,
        stages: int = 8,
        channels: int = 32,
    ) -> None:
        operator = as_operator(A, shape)
        if learn_matrix and operator.get_matrix() is None and not isinstance(A, Operator):
            operator = Matrix(operator.to_dense(), operator.signal_shape)  # such as a sparse array
        super().__init__(operator)
        m, n = operator.shape
        if len(self.signal_shape) != 2:
            raise ValueError(
                f"shape must be the (height, width) that A of shape {operator.shape} measures, "
                f"got {self.signal_shape}"
            )
        if learn_matrix and (not self.has_matrix or operator.is_complex or m > n):
            raise ValueError(f"learn_matrix needs a real matrix A with m <= N, got {operator}")
        if validate_integer(stages, "stages") > _MAX_STAGES:
            raise ValueError(f"stages must be at most {_MAX_STAGES}, got {stages}")
        self.blocks, self.learn_matrix = bool(blocks), bool(learn_matrix)
        self.width = validate_integer(channels, "channels")
        self.complex = operator.is_complex and not operator.real_signals
        self.denoisers = nn.ModuleList(Denoiser(self.complex, self.width) for _ in range(stages))
        self.steps = nn.Parameter(torch.ones(stages))
        if learn_matrix:
            self.sensing_0 = nn.Parameter(self._buffers.pop("sensing_0"))  # type: ignore[arg-type]
            self.register_buffer("spectrum", torch.ones(n))
            self.register_buffer("noise", torch.tensor(0.0))
        elif self.has_matrix:
            self.register_buffer("gain", torch.zeros_like(self.sensing_0))
        else:
            self.register_buffer("gain", torch.tensor(0.0))

    def get_config(self) -> dict[str, Any]:
        return {
            "blocks": self.blocks,
            "learn_matrix": self.learn_matrix,
            "stages": len(self.denoisers),
            "channels": self.width,
        }

    def measurements(self, y: Tensor) -> Tensor:
        m = self.operator_shape[0]
        if y.is_complex() and not self.has_complex_operator:
            raise TypeError(f"y must be real, as A is, got {y.dtype}")
        if self.blocks and (y.dim() < 3 or y.shape[-1] != m or 0 in y.shape[-3:]):
            raise ValueError(
                f"y must have shape (..., rows, columns, {m}) to match the model's A of shape "
                f"{self.operator_shape}, got {tuple(y.shape)}"
            )
        flat = super().measurements(y)
        return flat.reshape(-1, *y.shape[-3:]) if self.blocks else flat

    @use_full_precision
    def measure(self, x: Tensor) -> Tensor:
        """Measure images without noise.

        Args:
            x: Images, `[B, height, width]`.

        Returns:
            Measurements `[B, m]` or, with `blocks=True`, `[B, rows, columns, m]`.
        """
        is_learning = self.learn_matrix and self.training
        A = Matrix(self._get_matrix(), self.signal_shape) if is_learning else self.A
        blocks = split_blocks(self.batch_signals(x), self.signal_shape)
        y = A.apply(blocks.flatten(0, 2))
        return y.unflatten(0, blocks.shape[:3]) if self.blocks else y

    @use_full_conv_precision
    def recover(self, y: Tensor) -> Tensor:
        use_bfloat16 = select_compute_dtype(self, self.steps) is torch.bfloat16
        if self.has_matrix:
            matrix, gain = self.compute_matrices()
            first_step = later_step = _DataStep.from_matrices(matrix, gain)
            if use_bfloat16 and not matrix.is_complex():
                later_step = _DataStep.from_matrices(matrix.bfloat16(), gain.bfloat16())
        else:
            self._check_fitted()
            A = self.A
            first_step = later_step = _DataStep(A.apply, lambda r: A.apply_adjoint(r * self.gain))
        chunk_size = max(1, _CHUNK_PIXEL_COUNT // math.prod(self._get_output_shape(y)))
        chunks = [y] if torch.compiler.is_compiling() else y.split(chunk_size)
        images = [self._run_stages(c, first_step, later_step, use_bfloat16) for c in chunks]
        return torch.cat(images).flatten(1)

    def compute_matrices(self) -> tuple[Tensor, Tensor]:
        # Returns A and the data step's gain, both [m, N], if A is a matrix.
        self._check_fitted()
        matrix = self._get_matrix()
        if self.learn_matrix:
            return matrix, _compute_gain(matrix, self.signal_shape, self.spectrum, self.noise)
        return matrix, self.gain

    def compute_residual(self, y: Tensor, x: Tensor) -> Tensor:
        """Return the relative total variation: another operator's `y` gives a noise-like image."""
        gradients = compute_image_gradients(x.unflatten(1, self._get_output_shape(y)))
        return gradients.flatten(1).abs().sum(dim=1) / x.abs().sum(dim=1)

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        y, A = self.measurements(y), self.A
        if not self.has_matrix:
            self.gain.fill_(1 / (A.compute_squared_norm_bound(self.precision, y.device) or 1))
            return
        basis, peak = DCTBasis(self.signal_shape), float(x.abs().max()) or 1.0
        blocks = split_blocks(x, self.signal_shape).flatten(0, 2)
        powers = (basis.apply_adjoint(chunk / peak).abs().square() for chunk in blocks.split(1024))
        power = torch.stack([chunk.sum(dim=0) for chunk in powers]).sum(dim=0) / len(blocks)
        power = power.clamp_min(1e-12)
        # The spectrum of a denoiser's error lies between that of the images and a flat one.
        spectrum = (power / power.median()).sqrt()
        noise = ((y - self.measure(x)) / peak).abs().square().mean() / power.median()
        if self.learn_matrix:
            strongest = power.topk(A.shape[0]).indices
            self.sensing_0.copy_(basis.apply(F.one_hot(strongest, len(power)).to(power)))
            self.spectrum.copy_(spectrum)
            self.noise.copy_(noise)
        else:
            matrix = A.to_dense(torch.float64, x.device)
            self.gain.copy_(_compute_gain(matrix, self.signal_shape, spectrum, noise))

    def augment(self, x: Tensor, generator: torch.Generator) -> Tensor:
        draws = torch.rand(7, generator=generator).tolist()
        x = x.flip([axis for axis in (1, 2) if draws[axis] < 0.5])
        if draws[0] < 0.5 and x.shape[1] == x.shape[2]:
            x = x.mT
        if self.blocks and draws[3] < _PADDING_PROBABILITY:
            height, width = self.signal_shape
            bottom, right = int(draws[4] * height), int(draws[5] * width)
            x = F.pad(x[:, : x.shape[1] - bottom, : x.shape[2] - right], (0, right, 0, bottom))
        return x * 1j ** (4 * draws[6]) if self.complex else x

    def compute_loss(self, errors: Tensor) -> Tensor:
        """Return the mean RMS error, which tracks mean PSNR better than the squared error does."""
        return (errors + 1e-12).sqrt().mean()

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Return Adam with gradient clipping, because the stages amplify each other's errors."""

        def clip_gradients(*_: object) -> None:
            nn.utils.clip_grad_norm_(self.parameters(), _MAX_GRAD_NORM, foreach=True)

        optimizer = super().create_optimizer()
        optimizer.register_step_pre_hook(clip_gradients)
        return optimizer

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [{"params": [self.steps, *self.denoisers.parameters()]}]
        if self.learn_matrix:
            groups.append({"params": [self.sensing_0], "lr_scale": 0.1})
        return groups

    def batch_signals(self, x: Tensor) -> Tensor:
        if not self.blocks:
            return super().batch_signals(x)
        height, width = self.signal_shape
        if x.dim() < 2 or x.shape[-2] % height or x.shape[-1] % width:
            raise ValueError(
                f"x must hold images made of whole blocks of shape {self.signal_shape}, got "
                f"{tuple(x.shape)}; pycsx.imaging.patches cuts them"
            )
        return x.reshape(-1, *x.shape[-2:])

    def get_calibration_operator(self) -> Operator | None:
        # Intervals need one fixed operator for the whole image.
        return None if self.blocks or self.learn_matrix else self.A

    def _get_operator(self) -> Operator:
        if not self.learn_matrix:
            return super()._get_operator()
        return Matrix(self._get_matrix().detach(), self.signal_shape)

    def _get_matrix(self) -> Tensor:
        # A learned matrix has rows of unit norm, or training would scale it above the noise.
        return F.normalize(self.sensing_0) if self.learn_matrix else self.sensing_0

    def _count_input_axes(self, shape: tuple[int, ...]) -> int:
        return 3 if self.blocks else super()._count_input_axes(shape)

    def _get_output_shape(self, y: Tensor) -> tuple[int, ...]:
        height, width = self.signal_shape
        return (y.shape[1] * height, y.shape[2] * width) if self.blocks else (height, width)

    def _run_stages(
        self, y: Tensor, first_step: _DataStep, later_step: _DataStep, use_bfloat16: bool
    ) -> Tensor:
        """The stages compute an update of the linear estimate, which needs little precision."""
        grid, block_shape = y.shape[:3] if self.blocks else (y.shape[0], 1, 1), self.signal_shape
        y = y.flatten(0, -2)
        rows = first_step.backproject(y)
        residual = y - first_step.measure(rows)
        estimate = join_blocks(rows.unflatten(0, grid), block_shape)
        update = correction = torch.zeros_like(estimate)
        features = None
        for denoiser, step in zip(self.denoisers, self.steps, strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
                detail, features = denoiser(estimate + update, correction, features)
            update = update + detail
            measured = later_step.measure(split_blocks(update, block_shape).flatten(0, 2))
            rows = later_step.backproject(residual - measured)
            correction = join_blocks(rows.unflatten(0, grid), block_shape).to(estimate.dtype)
            update = update + step * correction
        return estimate + update


def _compute_gain(
    matrix: Tensor, shape: tuple[int, ...], spectrum: Tensor, noise: Tensor
) -> Tensor:
    """`residual @ gain` is the linear MMSE estimate of an error with this DCT power spectrum."""
    # At these sizes, products with DCT matrices take a third of the time of FFTs.
    vertical, horizontal = (DCTBasis(size).to_dense().to(matrix) for size in shape)
    rows = matrix.conj().unflatten(1, shape)
    coefficients = ((rows @ horizontal).mT.contiguous() @ vertical) * spectrum.view(shape).mT
    weighted = ((coefficients @ vertical.mT).mT.contiguous() @ horizontal.mT).flatten(1)
    gram = weighted @ matrix.mT
    ridge = noise + 1e-7 * gram.diagonal().real.mean()  # for repeated rows
    inverse = torch.linalg.inv(gram + torch.diag(ridge.expand(len(gram))))
    return torch.matmul(inverse, weighted)

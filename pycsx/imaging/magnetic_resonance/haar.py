"""The iterations of the method "haar", which alternate a data step with `shrink_haar`.

Each signal of a batch has its own mask and maps, so they are part of the state.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pycsx.imaging.magnetic_resonance.kspace import compute_power
from pycsx.ops.parallel_imaging import apply_coil_maps, shrink_haar, update_kspace
from pycsx.solvers.algorithms import Algorithm, IterationLoop, State

MAX_ITERATIONS = 200
_THRESHOLD_PER_NOISE_LEVEL = 1.8
_THRESHOLD_PER_INTENSITY = 0.05  # of the object; model errors cause aliasing without any noise
_MIN_MISSING_FRACTION = 1e-4  # keeps the threshold positive for a full, noiseless scan
_RHO, _RELAXATION = 0.25, 1.8
_INITIAL_THRESHOLD_FACTOR = 2.5  # until the first check; it removes aliasing faster
_PHASE_BANDWIDTH = 5  # cycles per field of view
_CHECK_INTERVAL = 4
_OFF_GRID_FACTOR = 0.8  # the noise level of a trajectory is an upper bound
_MAX_MOMENTUM = 0.9


def compute_thresholds(noise: Tensor, images: Tensor, sampled_fractions: Tensor) -> Tensor:
    """Return the thresholds `[B]` that suppress the larger of the noise and the aliasing.

    Args:
        noise: The noise levels `[B]`.
        images: The zero-filled images `[B, sets, H, W]`.
        sampled_fractions: The fraction `[1 or B]` of k-space that is sampled.
    """
    magnitudes = compute_power(images.to(torch.complex128)).sum(dim=1).sqrt().flatten(1)
    intensity = (magnitudes.square().sum(dim=1) / magnitudes.sum(dim=1)).to(noise)
    missing = (1 - sampled_fractions).clamp_min(_MIN_MISSING_FRACTION)
    aliasing = _THRESHOLD_PER_INTENSITY * intensity * missing.sqrt()
    thresholds = aliasing.maximum(_THRESHOLD_PER_NOISE_LEVEL * noise)
    return thresholds.where(thresholds > 0, 1)


def estimate_smooth_phase(images: Tensor) -> Tensor:
    """Return the phase factors of blurred `images`. Without them, an image has fewer details."""
    rows, columns = (torch.fft.fftfreq(n, 1 / n, device=images.device) for n in images.shape[-2:])
    window = torch.exp(
        (rows[:, None] ** 2 + columns**2).clamp_max(1000) / (-2 * _PHASE_BANDWIDTH**2)
    )
    blurred: Tensor = torch.fft.ifft2(torch.fft.fft2(images) * window.to(images))
    return blurred.sgn().where(blurred != 0, 1)


class HaarIteration(Algorithm):
    """The threshold schedule and the stopping measure, which is the relative change of the image.

    The state has "x" and "previous" `[B, sets, H, W]`. The data are divided by the threshold, so
    "thresholds" `[B, sets]` ends at a constant.
    """

    def __init__(self, real: bool, threshold: float) -> None:
        self.real, self.threshold = real, threshold
        self._is_final_threshold = False

    def run(self, state: State, x: Tensor) -> tuple[Tensor, Tensor]:
        """Iterate from the images `x`, and return the images and whether each converged."""
        state |= {"x": x, "previous": x}
        loop = IterationLoop(self.default_tol, MAX_ITERATIONS, lambda *_: None)
        solution = loop.run(self, state, x.real.new_ones(len(x)))
        return solution.x.view(x.shape), solution.gap <= self.default_tol

    def get_check_interval(self, iteration: int) -> int:
        return _CHECK_INTERVAL

    def adapt_state(self, state: State, iteration: int) -> State:
        self._is_final_threshold = iteration > 0
        threshold = self.threshold * (1 if iteration else _INITIAL_THRESHOLD_FACTOR)
        return state | {"thresholds": state["x"].real.new_full(state["x"].shape[:2], threshold)}

    def compute_gap(self, state: State, tol: float) -> Tensor:
        if not self._is_final_threshold:
            return state["x"].real.new_full((len(state["x"]),), math.inf)
        change, norm = (
            torch.linalg.vector_norm(torch.view_as_real(values).flatten(1), dim=1)
            for values in (state["x"] - state["previous"], state["x"])
        )
        return torch.div(change, norm.clamp_min(torch.finfo(norm.dtype).tiny))

    def get_signals(self, state: State) -> Tensor:
        return state["x"].flatten(1).clone()


class CoilSplitting(HaarIteration):
    """Douglas-Rachford on the coil images, for Cartesian samples and orthonormal maps.

    The data step is diagonal in k-space, and the other step is `S shrink(S' v)` for the maps `S`.
    So an iteration has one FFT pair per coil, and no step size limits it. Only the axes along which
    a mask varies are transformed. The FFTs are unnormalized, and `shrink_haar` applies their scale.
    """

    default_tol = 3e-3

    def __init__(self, real: bool, axes: tuple[int, ...], size: int) -> None:
        super().__init__(real, math.sqrt(size))
        self._axes, self._size = axes, size

    def step(self, state: State) -> State:
        maps = state.get("maps")
        images = torch.fft.ifftn(state["z"], dim=self._axes, norm="forward")
        images = images if maps is None else apply_coil_maps(maps, images, adjoint=True)
        x = shrink_haar(images, state["thresholds"], 1 / self._size, self.real)
        prediction = torch.fft.fftn(x if maps is None else apply_coil_maps(maps, x), dim=self._axes)
        update_kspace(state["z"], prediction, state["y"], state["weights"], _RELAXATION)
        return state | {"x": x, "previous": state["x"]}


class AcceleratedGradient(HaarIteration):
    """FISTA on `normal(coil images) = adjoint`, for samples off the grid and orthonormal maps."""

    default_tol = 6e-3  # momentum keeps the image moving after its error has stopped falling

    def __init__(self, real: bool, normal: Callable[[Tensor], Tensor], step_size: float) -> None:
        super().__init__(real, _OFF_GRID_FACTOR * math.sqrt(_RHO * step_size))
        self._normal, self._step_size, self._step_count = normal, step_size, 0

    def step(self, state: State) -> State:
        self._step_count += 1
        momentum = min((self._step_count - 1) / (self._step_count + 2), _MAX_MOMENTUM)
        point = torch.lerp(state["x"], state["previous"], -momentum)
        images = self._normal(apply_coil_maps(state["maps"], point))
        descent = state["adjoint"] - apply_coil_maps(state["maps"], images, adjoint=True)
        x = shrink_haar(
            point.add_(descent, alpha=self._step_size), state["thresholds"], 1, self.real
        )
        return state | {"x": x, "previous": state["x"]}


def solve_cartesian(
    kspace: Tensor, masks: Tensor, maps: Tensor | None, thresholds: Tensor, real: bool
) -> tuple[Tensor, Tensor]:
    """Return the images `[B, sets, H, W]` and whether each converged.

    Args:
        kspace: `fft2(coil images, norm="ortho")` `[B, coils, H, W]`, zero outside the mask.
        masks: Booleans `[B, H, W]`.
        maps: Sensitivities `[B, sets, coils, H, W]`, orthonormal or zero, or None for one coil.
        thresholds: Positive values `[B]`.
        real: Whether the images are real.
    """
    has_columns, has_rows = (bool((masks == masks.narrow(a, 0, 1)).all()) for a in (-2, -1))
    if has_rows and not has_columns:  # FFTs are fastest along the last axis
        maps = None if maps is None else maps.mT
        images, converged = solve_cartesian(kspace.mT, masks.mT, maps, thresholds, real)
        return images.mT.contiguous(), converged
    scales = thresholds.view(-1, 1, 1, 1)
    y = torch.fft.ifft(kspace / scales, dim=-2, norm="ortho") if has_columns else kspace / scales
    state = {"y": y.contiguous(), "weights": masks.to(thresholds.dtype).contiguous() / (1 + _RHO)}
    state["z"] = state["y"].clone()
    if maps is not None:
        state["maps"] = maps.contiguous()
    axes = (-1,) if has_columns else (-2, -1)
    size = math.prod(y.shape[axis] for axis in axes)
    x = y.new_zeros(len(y), 1 if maps is None else maps.shape[1], *y.shape[-2:])
    images, converged = CoilSplitting(real, axes, size).run(state, x)
    return images * (scales * math.sqrt(size)), converged


def solve_off_grid(
    adjoint: Tensor,
    normal: Callable[[Tensor], Tensor],
    step_size: float,
    maps: Tensor,
    thresholds: Tensor,
    real: bool,
) -> tuple[Tensor, Tensor]:
    """Return the images `[B, sets, H, W]` and whether each converged.

    Args:
        adjoint: The adjoint of the density-compensated samples, `[B, sets, H, W]`.
        normal: The density-compensated normal operator of coil images `[B, coils, H, W]`.
        step_size: Less than 4/3 of the inverse of its norm.
        maps: As for `solve_cartesian`.
        thresholds: As for `solve_cartesian`.
        real: As for `solve_cartesian`.
    """
    scales = thresholds.view(-1, 1, 1, 1)
    state = {"adjoint": adjoint / scales, "maps": maps.contiguous()}
    algorithm = AcceleratedGradient(real, normal, step_size)
    images, converged = algorithm.run(state, step_size * state["adjoint"])
    return images * scales, converged

"""Deconvolution of a file of images."""

import dataclasses
from pathlib import Path

import numpy as np

from pycsx import imaging, io
from pycsx._core.arguments import Device, NumPyArray, as_tensor
from pycsx.pipelines.arguments import (
    ProgressCallback,
    count_non_finite,
    ignore_progress,
    prefix_errors_with_path,
)


@dataclasses.dataclass
class DeconvolveResult:
    """What `deconvolve_file` wrote.

    Attributes:
        shape: The shape of the output's array.
        lam: The penalty weight of each image or color channel.
        not_converged: The number of those that did not converge.
        notes: Remarks on how the output was stored.
    """

    shape: tuple[int, ...]
    lam: list[float]
    not_converged: int
    notes: list[str]


def deconvolve_file(
    capture: Path,
    psf: Path,
    output: Path,
    *,
    method: str = "tv",
    lam: float | None = None,
    positive: bool = True,
    background: float = 0.0,
    shape: tuple[int, ...] | None = None,
    tol: float = 1e-2,
    max_iter: int | None = None,
    device: Device = "cpu",
    on_progress: ProgressCallback = ignore_progress,
) -> DeconvolveResult:
    """Apply `imaging.deconvolve` to each image or color channel in a file.

    Args:
        capture: A file with an image `[H, W]`, a color image `[H, W, 3]` or `[H, W, 4]`, whose
            alpha channel is dropped, or a stack `[frames, H, W]`.
        psf: A file with the point spread function: gray, or color for a color capture.
        output: The file for the scenes, in the layout of `capture`.
        method: As for `imaging.deconvolve`.
        lam: As for `imaging.deconvolve`.
        positive: As for `imaging.deconvolve`.
        background: As for `imaging.deconvolve`.
        shape: As for `imaging.deconvolve`.
        tol: As for `imaging.deconvolve`.
        max_iter: As for `imaging.deconvolve`.
        device: The device to compute on.
        on_progress: Called with the fraction of the job that each image completes.

    Returns:
        The output's shape and the penalty weights.

    Raises:
        ValueError: If the shapes do not fit, or a value is not finite.
    """
    io.check_output(output, capture, psf)
    data, response = io.read(capture), io.read(psf)
    is_color, has_color_psf = (
        each.ndim == 3 and each.shape[2] in (3, 4) for each in (data, response)
    )
    if (
        data.ndim not in (2, 3)
        or not data.size
        or response.ndim != 2 + (is_color and has_color_psf)
    ):
        raise ValueError(
            f"expected images in {capture} and one point spread function in {psf}, in color only "
            f"if the capture is, got shapes {data.shape} and {response.shape}"
        )
    if shape is not None and len(shape) != 2:
        raise ValueError(f"`shape` must be (height, width), got {shape}")
    scene_shape = shape or (data.shape[:2] if is_color else data.shape[-2:])
    output_shape = (*scene_shape, 3) if is_color else (*data.shape[:-2], *scene_shape)
    count, kernel = 3 if is_color else len(data) if data.ndim == 3 else 1, response.values
    summary = DeconvolveResult(output_shape, [], 0, [])

    def recover_image(index: int) -> NumPyArray:
        image = data[..., index] if is_color else data[index] if data.ndim == 3 else data.values
        if invalid_count := count_non_finite(image):
            raise ValueError(
                f"{capture}: expected finite values, got {invalid_count} that are NaN or infinite"
            )
        with prefix_errors_with_path(f"{capture} with {psf}"):
            result = imaging.deconvolve(
                as_tensor(image.astype(np.float32, casting="same_kind"), "capture").to(device),
                kernel[..., index] if has_color_psf else kernel,
                lam,
                method=method,
                positive=positive,
                background=background,
                shape=shape,
                tol=tol,
                max_iter=max_iter,
            )
        summary.lam.append(float(result.lam))
        summary.not_converged += int(not result.converged)
        on_progress(1 / count)
        return result.x.numpy(force=True)

    with io.writing(output, output_shape, np.float32) as append:
        scenes = map(recover_image, range(count))
        for block in [np.stack(list(scenes), axis=-1)] if is_color else scenes:
            append(block)
    summary.notes = [append.note] if append.note else []
    return summary

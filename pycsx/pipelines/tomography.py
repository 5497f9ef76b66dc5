"""Reconstruction of CT slices from a file of projections."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import torch

from pycsx import imaging, io
from pycsx._core.arguments import Device, NumPyArray, as_floating, as_tensor, validate_integer
from pycsx.io.limits import wrap_file_errors
from pycsx.io.reading import get_format_title, split_spec
from pycsx.pipelines.arguments import (
    ProgressCallback,
    ignore_progress,
    prefix_errors_with_path,
    require_if_given,
)

_MAX_CENTER_SLICES = 16
_MAX_RADIANS = 2 * math.pi + 1e-3
_BATCH_VALUES = 1 << 22  # of the slices that a GPU reconstructs together


@dataclasses.dataclass
class CTResult:
    """What `reconstruct_ct_file` wrote.

    Attributes:
        shape: The shape of the output's array.
        views: The number of views that were used.
        center: The position of the rotation axis, in the file's detector pixels.
        lam: Each slice's penalty weight; empty for filtered backprojection.
        not_converged: The number of slices that did not converge.
        notes: Remarks on how the input was interpreted and the output was stored.
    """

    shape: tuple[int, ...]
    views: int
    center: float
    lam: list[float]
    not_converged: int
    notes: list[str]


def reconstruct_ct_file(
    projections: Path,
    output: Path,
    *,
    angles: Path | None = None,
    flat: Path | None = None,
    dark: Path | None = None,
    center: float | None = None,
    slice_index: int | None = None,
    view_step: int = 1,
    binning: int = 1,
    method: str = "tv",
    lam: float | None = None,
    positive: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    device: Device = "cpu",
    on_progress: ProgressCallback = ignore_progress,
) -> CTResult:
    """Reconstruct the slices of a parallel-beam scan.

    Args:
        projections: A Data Exchange HDF5 file, whose flat and dark frames and angles are used, or
            an array `[angles, detector]` or `[angles, slices, detector]`.
        output: The file for the slices, `[N, N]` or `[slices, N, N]`.
        angles: A file of angles, in degrees unless all are within 2 pi. Default: the scan's, or
            equally spaced from 0 to below 180 degrees.
        flat: A file of frames without the object. With it, `projections` are counts; without it,
            line integrals.
        dark: A file of frames without the beam.
        center: The detector position of the rotation axis. Default: it is estimated.
        slice_index: The only slice to reconstruct, from 0.
        view_step: Use every view at this step.
        binning: Average this many detector pixels, which divides the slices' size `N`.
        method: "tv", or "fbp" for filtered backprojection.
        lam: As for `imaging.ct`.
        positive: As for `imaging.ct`.
        tol: As for `imaging.ct`.
        max_iter: As for `imaging.ct`.
        device: The device to compute on.
        on_progress: Called with the fraction of the job that each batch completes.

    Returns:
        The output's shape and the parameters that were used.

    Raises:
        ValueError: If the arguments conflict, the shapes do not match, or a value is not finite.
    """
    if method not in ("tv", "fbp"):
        raise ValueError(f"`method` must be tv or fbp, got {method!r}")
    options = {"lam": lam, "positive": positive, "tol": tol, "max_iter": max_iter}
    require_if_given(method == "tv", "`method=tv`", **options)
    io.check_output(output, projections, angles, flat, dark)
    members = _find_exchange_members(projections)
    flat, dark = flat or members.get("data_white"), dark or members.get("data_dark")
    require_if_given(flat, "`flat`", dark=dark)
    scan = _Scan(
        io.read(members.get("data", projections)),
        None if flat is None else io.read(flat),
        None if dark is None else io.read(dark),
        validate_integer(view_step, "`view_step`"),
        validate_integer(binning, "`binning`"),
    )
    degrees, notes = _read_angles(angles or members.get("theta"), scan.data)
    degrees, indices = degrees[::view_step], range(scan.slice_count)
    # Slices from the whole scan locate the axis, so a slice is the same alone as in the volume.
    sample = indices[:: math.ceil(len(indices) / _MAX_CENTER_SLICES)]
    if slice_index is not None:
        if slice_index not in indices:
            raise ValueError(
                f"`slice_index` must be from 0 to {len(indices) - 1} for {scan.data.source} of "
                f"shape {scan.data.shape}, got {slice_index}"
            )
        indices = range(slice_index, slice_index + 1)

    size, not_converged = scan.data.shape[-1] // binning, 0
    lams: list[float] = []
    shape = (size, size) if len(indices) == 1 else (len(indices), size, size)
    batch_size = 1 if torch.device(device).type == "cpu" else max(1, _BATCH_VALUES // size**2)
    with io.writing(output, shape, np.float32) as append:
        if center is None:
            with prefix_errors_with_path(projections):
                axis = imaging.estimate_rotation_center(scan.read_sinograms(sample), degrees)
            center = (axis + 0.5) * binning - 0.5
        elif not 0 <= (axis := (center + 0.5) / binning - 0.5) < size:
            raise ValueError(f"`center` must be on the {size * binning} pixels, got {center}")
        for start in range(0, len(indices), batch_size):
            sinograms = scan.read_sinograms(indices[start : start + batch_size]).to(device)
            if method == "fbp":
                slices = imaging.backproject_filtered(sinograms, degrees, axis)
            else:
                result = imaging.ct(
                    sinograms,
                    degrees,
                    axis,
                    lam,
                    positive=positive,
                    tol=1e-2 if tol is None else tol,
                    max_iter=max_iter,
                )
                slices, lams = result.x, lams + result.lam.tolist()
                not_converged += int((~result.converged).sum())
            append(slices.numpy(force=True))
            on_progress(len(slices) / len(indices))
    notes = list(filter(None, [*notes, append.note]))
    return CTResult(shape, len(degrees), center, lams, not_converged, notes)


@dataclasses.dataclass
class _Scan:
    """The projections in a file, which are read a few slices at a time."""

    data: io.Data
    flat: io.Data | None
    dark: io.Data | None
    view_step: int
    binning: int

    def __post_init__(self) -> None:
        shape = self.data.shape
        if len(shape) not in (2, 3) or not self.data.size or shape[-1] < self.binning:
            raise ValueError(
                f"{self.data.source}: expected shape (angles, detector) or (angles, slices, "
                f"detector) with at least {self.binning} detector pixels, got {shape}"
            )
        for frames in (self.flat, self.dark):
            if frames is not None and shape[1:] not in (frames.shape, frames.shape[1:]):
                raise ValueError(
                    f"{frames.source}: expected frames of shape {shape[1:]} to match "
                    f"{self.data.source} of shape {shape}, got {frames.shape}"
                )
        self.slice_count = shape[1] if len(shape) == 3 else 1

    def read_sinograms(self, indices: range) -> torch.Tensor:
        """Return the line integrals `[slices, views, binned detector]`."""
        return torch.stack([self._read_sinogram(index) for index in indices])

    def _read_sinogram(self, index: int) -> torch.Tensor:
        def read_row(data: io.Data) -> torch.Tensor:
            row = data[..., index, :] if self.data.ndim == 3 else data.values
            return as_floating(as_tensor(row, data.source)).float()

        values = read_row(self.data)[:: self.view_step]
        if self.flat is not None:
            dark = 0.0 if self.dark is None else read_row(self.dark)
            with prefix_errors_with_path(self.flat.source):
                values = imaging.compute_attenuation(values, read_row(self.flat), dark)
        if invalid_count := int((~values.isfinite()).sum()):
            raise ValueError(
                f"{self.data.source}: expected finite values, got {invalid_count} that are NaN or "
                f"infinite in slice {index}"
            )
        return torch.nn.functional.avg_pool1d(values, self.binning)


def _find_exchange_members(spec: Path) -> dict[str, Path]:
    """Return the datasets of a Data Exchange file by name, or nothing for any other file."""
    path, name = split_spec(spec)
    is_hdf5 = get_format_title(path) == "HDF5" and path.is_file()
    if not (is_hdf5 and name in (None, "exchange/data", "/exchange/data")):
        return {}
    from pycsx.io.formats import hdf5

    with wrap_file_errors(str(path), "HDF5"):
        keys = [key for key in hdf5.list_member_names(path) if key.startswith("exchange/")]
    members = {key.removeprefix("exchange/"): Path(f"{path}:{key}") for key in keys}
    return members if "data" in members else {}


def _read_angles(path: Path | None, projections: io.Data) -> tuple[NumPyArray, list[str]]:
    """Return the angles in degrees, and a note on any assumption about them."""
    view_count = len(projections)
    if path is None:
        note = f"the {view_count} rows were taken as views from 0 to below 180 degrees"
        return np.arange(view_count) * (180 / view_count), [note]
    data = io.read(path)
    if (angles := data.values.astype(float).ravel()).shape != (view_count,):
        raise ValueError(
            f"{path}: expected {view_count} angles, one for each index of the first axis of "
            f"{projections.source} of shape {projections.shape}, got shape {data.shape}"
        )
    units = "".join(data.units or ()).lower()
    if units.startswith("rad") or (
        not units.startswith("deg") and abs(angles).max() <= _MAX_RADIANS
    ):
        return np.rad2deg(angles), ["the angles were taken as radians"]
    return angles, []

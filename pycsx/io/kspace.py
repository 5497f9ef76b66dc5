"""MRI raw data, from the formats that say which axis holds the coils."""

import dataclasses
import os
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from pycsx._core.arguments import ArrayT
from pycsx._core.files import PathLike
from pycsx.io.data import Data, Values
from pycsx.io.formats import bart
from pycsx.io.limits import FileError, wrap_file_errors
from pycsx.io.reading import files, get_format_title, read, split_spec

_FASTMRI_TARGETS = ("reconstruction_rss", "reconstruction_esc")


@dataclasses.dataclass(frozen=True, eq=False)
class KSpace:
    """The result of `read_kspace`. K-space and image are centered, and the FFT is orthonormal.

    Attributes:
        values: Samples `[..., coils, H, W]`, zero where not sampled. The last axes are `D, H, W`
            for a volume, and those of `trajectory` if there is one.
        is_volume: Whether the samples are a 3-D transform.
        trajectory: The frequencies `[..., H, W, 3]` of samples off the grid, else None.
        image_shape: The central part of the image that is not oversampling, if the file says.
        reference: The calibration lines of a separate scan, laid out as `values`, else None.
        bart_layout: The file's axes that `values` has, if it is in BART's layout.
    """

    values: Values
    is_volume: bool = False
    trajectory: Values | None = None
    image_shape: tuple[int, ...] | None = None
    reference: Values | None = None
    bart_layout: bart.Layout | None = None

    def crop(self, images: ArrayT) -> ArrayT:
        """Remove the oversampled margins of the field of view.

        Args:
            images: Reconstructions `[..., H, W]` or `[..., D, H, W]` of `values`.

        Returns:
            The central `image_shape`, or as much of it as `images` has.
        """
        shape = self.image_shape or ()
        box = [slice(None)] * images.ndim
        for axis, size in enumerate(shape, -len(shape)):
            start = max(0, (images.shape[axis] - size) // 2)
            box[axis] = slice(start, start + size)
        return images[tuple(box)]


def read_kspace(spec: PathLike, trajectory: PathLike | None = None) -> KSpace:
    """Read MRI raw data in BART's, fastMRI's or the ISMRMRD format.

    Args:
        spec: A .cfl file, or an HDF5 file. `path:name` selects one of several ISMRMRD datasets.
        trajectory: A file with BART's trajectory `[3, readout, spokes]`, for samples
            `[1, readout, spokes, coils]`. In HDF5, the default is the dataset `trajectory`.

    Returns:
        The samples, with the coil axis before the image's axes.

    Raises:
        FileNotFoundError: If a path is not a regular file.
        FileError: If the file is damaged, or is a plain array.
    """
    if (kspace := find_kspace(spec, trajectory)) is None:
        raise FileError(
            f"{os.fspath(spec)}: expected BART, fastMRI or ISMRMRD data, got a plain array of "
            f"shape {read(spec).shape}; open it with `io.read`"
        )
    return kspace


def find_kspace(spec: PathLike, trajectory: PathLike | None = None) -> KSpace | None:
    """As `read_kspace`, but return None for a plain array."""
    path, name = split_spec(spec)
    if trajectory is not None:
        data, points = read(spec), read(trajectory)
        has_bart_shapes = data.shape[:3] == (1, *points.shape[1:3]) and len(points) == 3
        return _read_off_grid(data, points) if has_bart_shapes or is_bart_file(spec) else None
    if is_bart_file(spec):
        data = read(spec)
        layout = bart.Layout.from_shape(data.shape)
        if len(layout.image_axes) < 2:
            raise FileError(
                f"{data.source}: expected two or three of BART's first three axes to be longer "
                f"than 1, got shape {data.shape}"
            )
        values = layout.arrange_axes(data, bart.COIL_AXIS)
        return KSpace(values, len(layout.image_axes) == 3, bart_layout=layout)
    if get_format_title(path) != "HDF5" or not path.is_file():
        return None
    with wrap_file_errors(os.fspath(spec), "HDF5"):
        return _read_hdf5(path, name and name.strip("/"))


def is_bart_file(spec: PathLike) -> bool:
    """Return whether `read(spec)` opens a .cfl file."""
    return files(spec)[0].suffix.lower() == ".cfl"


def _read_off_grid(data: Data, points: Data) -> KSpace:
    if (*data.shape, 1, 1)[:3] != (1, *(*points.shape, 1)[1:3]) or len(points) != 3:
        raise FileError(
            f"{points.source}: expected a trajectory (3, readout, spokes) and samples (1, readout, "
            f"spokes, coils), got shapes {points.shape} and {data.shape}"
        )
    batch_axes = bart.Layout.from_shape(data.shape).batch_axes
    values = bart.Layout((2, 1), batch_axes).arrange_axes(data, bart.COIL_AXIS)
    trajectory = bart.Layout((2, 1, 0), batch_axes).arrange_axes(points).real
    return KSpace(values, trajectory=trajectory, bart_layout=bart.Layout((0, 1), batch_axes))


def _read_hdf5(path: Path, name: str | None) -> KSpace | None:
    import h5py

    from pycsx.io.formats import hdf5

    with h5py.File(path, "r") as file:
        members = hdf5.list_members(file)
        shapes = {key: hdf5.get_numeric_shape(member) or () for key, member in members.items()}
        groups = [
            key
            for key in members
            if name in (None, key) and f"{key}/xml" in members and f"{key}/data" in members
        ]
        for key in ("ismrmrd_header", *(f"{g}/{part}" for g in groups for part in ("xml", "data"))):
            if key in members:
                hdf5.check_storage(members[key])
        has_fastmri_fields = "acquisition" in file.attrs or any(
            key in members for key in ("ismrmrd_header", *_FASTMRI_TARGETS)
        )
        kspace_shape = shapes.get("kspace", ()) if name in (None, "kspace") else ()
        if len(kspace_shape) == 4 or (len(kspace_shape) == 3 and has_fastmri_fields):
            values = hdf5.open_dataset(path, members["kspace"]).values
            image_shape = _find_fastmri_image_shape(members, shapes)
            return KSpace(values if values.ndim == 4 else values[:, None], image_shape=image_shape)
    if len(groups) > 1:
        raise FileError(
            f"it holds {', '.join(groups)}; select one by adding :NAME to the file name"
        )
    if groups:
        from pycsx.io.formats import mrd

        values, reference, shape = mrd.read_acquisitions(path, groups[0])
        return KSpace(values, len(shape) == 3, image_shape=shape, reference=reference)
    if name in (None, "rawdata") and shapes.get("rawdata") and shapes.get("trajectory"):
        return find_kspace(f"{path}:rawdata", f"{path}:trajectory")
    return None


def _find_fastmri_image_shape(
    members: dict[str, Any], shapes: dict[str, tuple[int, ...]]
) -> tuple[int, ...] | None:
    for key in _FASTMRI_TARGETS:
        if len(shapes.get(key, ())) == 3:
            return shapes[key][1:]
    if "ismrmrd_header" not in members:
        return None
    header = ElementTree.fromstring(np.asarray(members["ismrmrd_header"]).item())
    sizes = [header.findtext(f".//{{*}}reconSpace/{{*}}matrixSize/{{*}}{axis}") for axis in "xy"]
    return tuple(max(1, int(size)) for size in sizes if size) if all(sizes) else None

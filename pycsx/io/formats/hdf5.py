"""HDF5 files."""

import contextlib
import math
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import h5py
import numpy as np

from pycsx.io.data import Box, Data, Values
from pycsx.io.formats import Target, variables
from pycsx.io.limits import FileError, check_decoded_size

COMPLEX_FIELDS = ("real", "imag")  # h5py converts only fields named "r" and "i"
# The attributes of the CF conventions, which netCDF-4 files follow.
_SCALE_ATTRIBUTES, _FILL_ATTRIBUTES = (
    ("scale_factor", "add_offset"),
    ("_FillValue", "missing_value"),
)
_BLOCK_SIZE, _MAX_SOFT_LINKS = 1 << 20, 16


def read_array(path: Path, name: str | None) -> Data:
    """Open the dataset `name`, or the only one, for lazy reading."""
    with h5py.File(path, "r") as file:
        members = list_members(file)
        if name is not None and (member := _resolve_links(file, name)) is not None:
            name = member.name.lstrip("/")
            members[name] = member
        shapes = {key: get_numeric_shape(member) for key, member in members.items()}
        dataset = members[name := variables.select_variable(name, shapes)]
        if not isinstance(dataset, h5py.Dataset):
            raise FileError(f"{name} is a group; it holds {variables.format_names(dataset)}")
        scalars = [key for key, shape in shapes.items() if shape in ((), (1,))]
        metadata = variables.read_metadata(
            scalars, lambda key: open_dataset(path, members[key]).values, 0, name
        )
        for attributes in (file.attrs, dataset.parent.attrs, dataset.attrs):
            metadata |= variables.read_metadata(attributes, attributes.get, dataset.ndim)
        return open_dataset(path, dataset, **metadata)


def list_members(file: h5py.File) -> dict[str, Any]:
    """Return each group and dataset once, by path, without following soft or external links."""
    members: dict[str, Any] = {}
    file.visititems(members.__setitem__)
    return members


def list_member_names(path: Path) -> list[str]:
    with h5py.File(path, "r") as file:
        return list(list_members(file))


def get_numeric_shape(member: Any) -> tuple[int, ...] | None:
    """Return the shape of a numeric dataset, or None for any other member."""
    is_numeric = isinstance(member, h5py.Dataset) and _get_dtype(member).kind in "biufc"
    return member.shape if is_numeric else None


def check_storage(dataset: h5py.Dataset) -> None:
    """Refuse a dataset that would read other files."""
    if dataset.is_virtual or dataset.external:
        raise FileError(
            f"{dataset.name} stores its values in other files; read one of those instead"
        )


def open_dataset(path: Path, dataset: h5py.Dataset, **metadata: Any) -> Data:
    """Wrap `dataset`. Each read reopens the file, so the result can be sent to another process."""
    name, dtype, attributes = dataset.name, _get_dtype(dataset), dataset.attrs
    check_storage(dataset)
    if dataset.shape is None:
        raise FileError(f"{name} is empty")
    value_count = max(math.prod(dataset.shape), math.prod(dataset.chunks or ()))
    check_decoded_size(path.stat().st_size, value_count * dtype.itemsize)
    scale, offset = (np.ravel(attributes.get(key, [])).astype(float) for key in _SCALE_ATTRIBUTES)
    if max(scale.size, offset.size) > 1:
        raise FileError(f"scale_factor and add_offset of {name} must be scalars, got arrays")
    fill_values = [value for key in _FILL_ATTRIBUTES for value in np.ravel(attributes.get(key, []))]
    is_packed = dtype.kind in "iuf" and bool(scale.size or offset.size or fill_values)

    def fetch(box: Box) -> Values:
        with h5py.File(path, "r") as file:
            stored = np.asarray(file[name][box])
        if stored.dtype.names == COMPLEX_FIELDS:
            block = np.empty(stored.shape, dtype)
            block.real, block.imag = stored["real"], stored["imag"]
            return block
        if not is_packed:
            return stored
        # A float32 dataset often has a float64 fill value, which must be rounded to match.
        is_missing = np.isin(stored, np.array(fill_values, dtype if dtype.kind == "f" else None))
        return np.where(is_missing, np.nan, stored * scale.prod() + offset.sum())

    physical_dtype = np.dtype(float) if is_packed and dtype.kind != "f" else dtype
    return Data(dataset.shape, physical_dtype, fetch, **metadata)


def check_target(target: Target) -> None:
    """Require that an update replaces no group and follows no link to another file."""
    if target.is_update:
        with h5py.File(target.path, "r") as file:
            if isinstance(_resolve_links(file, target.name), h5py.Group):
                raise FileError(f"{target.name} is a group; choose another name")
            parents = (_resolve_links(file, str(key)) for key in PurePosixPath(target.name).parents)
            if any(isinstance(parent, h5py.Dataset) for parent in parents):
                raise FileError(f"a parent of {target.name} is a dataset; choose another name")


def write_array(file: BinaryIO, target: Target, data: Data) -> None:
    """Write `data` as a dataset, with its metadata as attributes."""
    attributes = variables.get_metadata(data)
    with open_output(file, target) as output:
        if (previous := _resolve_links(output, target.name)) is not None:
            obsolete = {*_SCALE_ATTRIBUTES, *_FILL_ATTRIBUTES, "time_axis", "DIMENSION_LIST"}
            obsolete.update(variables.RATE_NAMES if data.rate else ())
            kept = (key for key in previous.attrs if not {key, key.lower()} & obsolete)
            attributes = {key: previous.attrs[key] for key in kept} | attributes
        dataset = create_dataset(output, target.name, data.shape, data.dtype)
        dataset.attrs.update(attributes)
        axis = int(np.argmax(data.shape))
        step = max(1, _BLOCK_SIZE * data.shape[axis] // max(1, data.size))
        for start in range(0, data.shape[axis] if data.size else 0, step):
            box = (*[slice(None)] * axis, slice(start, start + step))
            dataset[box] = data[box]


@contextlib.contextmanager
def open_output(file: BinaryIO, target: Target) -> Iterator[h5py.File]:
    """Open the temporary `file` as HDF5. In an update, it starts as a copy of the target."""
    if target.is_update:
        shutil.copyfile(target.path, file.name)
    # With a Python file object, h5py propagates a failed write as the original OSError.
    with (
        Path(file.name).open("r+b") as stream,
        h5py.File(stream, "r+" if target.is_update else "w") as output,
    ):
        yield output


def create_dataset(
    file: h5py.File, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> h5py.Dataset:
    """Create the dataset `name`, replacing any member or link of that name."""
    if name in file:
        del file[name]
    return file.create_dataset(name, shape, dtype)


def _resolve_links(file: h5py.File, name: str) -> Any:
    """Return the member at `name`, or None.

    h5py would follow an external link anywhere along the path, which lets an untrusted file read
    any other HDF5 file. So the path is resolved one component at a time.
    """
    member, parts, link_count = file, list(PurePosixPath(name).parts), 0
    while parts:
        if (part := parts.pop(0)).startswith("/"):
            member = file
            continue
        link = member.get(part, getlink=True) if isinstance(member, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            raise FileError(
                f"{name} links to another file; use {link.filename}:{link.path} instead"
            )
        if link is None or link_count > _MAX_SOFT_LINKS:
            return None
        if isinstance(link, h5py.SoftLink):
            parts[:0], link_count = PurePosixPath(link.path).parts, link_count + 1
        else:
            member = member[part]
    return member


def _get_dtype(dataset: h5py.Dataset) -> np.dtype[Any]:
    dtype: np.dtype[Any] = dataset.dtype
    return np.result_type(dtype["real"], np.complex64) if dtype.names == COMPLEX_FIELDS else dtype

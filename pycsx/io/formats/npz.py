"""NumPy's .npz archives, including SciPy's sparse matrices."""

import shutil
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pycsx.io.data import Data
from pycsx.io.formats import Target, npy, variables
from pycsx.io.limits import FileError, check_decoded_size, check_memory


def read_array(path: Path, name: str | None) -> Data:
    """Read the array `name`, or the only one."""
    shapes: dict[str, tuple[int, ...] | None] = {}
    errors: dict[str, FileError] = {}
    with zipfile.ZipFile(path) as archive:
        for key, member in _list_members(path).items():
            with archive.open(member) as file:
                try:
                    shape, _, dtype = npy.read_header(file, member.file_size)
                    check_memory(key, shape, dtype)
                    shapes[key] = shape if dtype.kind in "biufc" else None
                except FileError as error:
                    shapes[key], errors[key] = None, error
    if name is None and not errors and {"format", "shape", "data"} <= shapes.keys():
        import scipy.sparse

        return variables.wrap_sparse_matrix(scipy.sparse.load_npz(path))
    if errors and not any(shapes.values()):
        raise next(iter(errors.values()))
    if (name := variables.select_variable(name, shapes)) in errors:
        raise errors[name]
    with np.load(path, allow_pickle=False) as arrays:
        array, readable = arrays[name], sorted(shapes.keys() - errors.keys())
        return Data.of(array, **variables.read_metadata(readable, arrays.get, array.ndim, name))


def check_target(target: Target) -> None:
    """Require a readable archive for an update."""
    if target.is_update:
        _list_members(target.path)


def write_array(file: BinaryIO, target: Target, data: Data) -> None:
    """Write `data` and its metadata and, in an update, copy the other members."""
    members = _list_members(target.path) if target.is_update else {}
    metadata = variables.get_metadata(data, target.name, members)
    arrays = {key: Data.of(np.atleast_1d(value)) for key, value in metadata.items()}
    arrays[target.name] = data
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as output:
                npy.write_array(output, target, array)
        if members:
            with zipfile.ZipFile(target.path) as original:
                for member in (member for key, member in members.items() if key not in arrays):
                    with original.open(member) as source, archive.open(member, "w") as output:
                        shutil.copyfileobj(source, output)


def _list_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    check_decoded_size(path.stat().st_size, sum(member.file_size for member in members))
    # A damaged comment length makes the following directory entries part of the comment.
    if any(member.comment.startswith(b"PK") for member in members):
        raise ValueError("its directory is damaged")
    return {member.filename.removesuffix(".npy"): member for member in members}

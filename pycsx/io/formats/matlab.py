"""MATLAB's .mat files: versions 4 to 7 through SciPy, and version 7.3 through h5py."""

import dataclasses
import io
import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse

from pycsx.io.data import Data
from pycsx.io.formats import Target, variables
from pycsx.io.formats.matlab_elements import INTEGER_CLASSES, MatFile
from pycsx.io.limits import FileError

_DTYPES = {"double": "float64", "single": "float32", "logical": "bool", "sparse": "float64"}
_DTYPES |= {name: name for name in INTEGER_CLASSES}
_MAX_VARIABLE_BYTES = (1 << 31) - 1024  # MATLAB's limit before version 7.3
_VERSION_4, _VERSION_5, _VERSION_7_3 = range(3)


def read_array(path: Path, name: str | None) -> Data:
    """Read the variable or struct field `name`, or the only array."""
    readers = {_VERSION_4: _read_version_4, _VERSION_5: _read_version_5, _VERSION_7_3: _read_hdf5}
    return dataclasses.replace(readers[_read_version(path)](path, name), either_way=True)


def check_target(target: Target) -> None:
    """Require a valid variable name and, for an update, a file that can be extended."""
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", target.name, re.ASCII):
        raise FileError(f"expected a valid MATLAB variable name, got {target.name!r}")
    is_version_5 = target.is_update and _read_version(target.path) == _VERSION_5
    if is_version_5 and MatFile(target.path).byte_order != "<":
        raise FileError("a big-endian file cannot be updated; write a new file")


def check_array(data: Data) -> None:
    """Require an array within MATLAB's size limit."""
    if (size := data.size * data.dtype.itemsize) > _MAX_VARIABLE_BYTES:
        raise FileError(f"a .mat variable holds up to 2 GiB, got {size:,} bytes; use .h5 or .npy")


def write_array(file: BinaryIO, target: Target, data: Data) -> None:
    """Write `data` and its metadata and, in an update, keep the other variables."""
    version = _read_version(target.path) if target.is_update else None
    if version == _VERSION_7_3:
        return _update_hdf5(file, target, data)
    arrays = _load_version_4(target.path) if version == _VERSION_4 else {}
    original = MatFile(target.path) if version == _VERSION_5 else None
    existing = [variable.name for variable in original.variables] if original else list(arrays)
    if data.ndim == 1:  # a vector is stored as a column
        is_oriented = data.time_axis is not None or any("time_axis" in key for key in existing)
        data = dataclasses.replace(data, time_axis=0 if is_oriented else None)
    arrays |= variables.get_metadata(data, target.name, existing) | {target.name: data.values}
    scipy.io.savemat(file, arrays, oned_as="column")
    if original:
        for variable in original.variables:
            if variable.name not in arrays:
                original.copy_variable(variable, file)


def _read_version(path: Path) -> int:
    return int(scipy.io.matlab.matfile_version(str(path), appendmat=False)[0])


def _wrap_array(array: Any, metadata: dict[str, Any]) -> Data:
    wrap = variables.wrap_sparse_matrix if scipy.sparse.issparse(array) else Data.of
    return wrap(array, **metadata)


def _load_version_4(path: Path) -> dict[str, Any]:
    # From memory, a false size in a header cannot allocate more than the size of the file.
    return dict(scipy.io.loadmat(io.BytesIO(path.read_bytes()), spmatrix=False))


def _read_version_4(path: Path, name: str | None) -> Data:
    arrays = _load_version_4(path)
    shapes = {
        key: None if array.dtype.kind == "U" else array.shape for key, array in arrays.items()
    }
    array = arrays[name := variables.select_variable(name, shapes)]
    array = array.astype(float, copy=False) if array.dtype.kind in "iuf" else array
    return _wrap_array(array, variables.read_metadata(arrays, arrays.get, array.ndim, name))


def _read_version_5(path: Path, name: str | None) -> Data:
    file = MatFile(path)
    members = {variable.name: variable for variable in file.variables if variable.name}
    has_array = any(
        member.class_name in _DTYPES and math.prod(member.shape) > 1 for member in members.values()
    )
    for key, member in list(members.items()):
        is_needed = key == re.split(r"[.(]", name)[0] if name else not has_array
        if member.class_name == "struct" and is_needed:
            members |= {field.name: field for field in file.iter_fields(member)}

    def load(key: str) -> Any:
        if (class_name := members[key].class_name) not in (*_DTYPES, "char"):
            return None
        array = file.load(members[key])
        if class_name == "char" or array.dtype.kind == "c":
            return array
        # MATLAB stores integer-valued doubles in a smaller type, whose arithmetic would overflow.
        if scipy.sparse.issparse(array):  # its astype would use the unvalidated indices
            array.data = array.data.astype(_DTYPES[class_name], copy=False)
            return array
        return array.astype(_DTYPES[class_name], copy=False)

    shapes = {
        key: member.shape if member.class_name in _DTYPES else None
        for key, member in members.items()
    }
    if (array := load(name := variables.select_variable(name, shapes))) is None:
        raise _make_class_error(name, members[name].class_name)
    return _wrap_array(array, variables.read_metadata(members, load, array.ndim, name))


def _read_hdf5(path: Path, name: str | None) -> Data:
    import h5py

    from pycsx.io.formats import hdf5

    def get_class(key: str) -> str:
        attributes = members[key].attrs
        class_name = np.bytes_(attributes.get("MATLAB_class", "double")).decode()
        return "empty array" if attributes.get("MATLAB_empty") else class_name

    def get_shape(key: str) -> tuple[int, ...] | None:
        if get_class(key) not in _DTYPES:
            return None
        if "MATLAB_sparse" in members[key].attrs:
            return int(members[key].attrs["MATLAB_sparse"]), len(members[f"{key}.jc"]) - 1
        return (shape := hdf5.get_numeric_shape(members[key])) and shape[::-1]

    def load(key: str) -> Any:
        return hdf5.open_dataset(path, members[key]).values

    def load_metadata(key: str) -> Any:
        if get_class(key) == "char" and members[key].ndim == 2:
            return ["".join(map(chr, row)) for row in load(key).T]
        return load(key) if shapes[key] and isinstance(members[key], h5py.Dataset) else None

    with h5py.File(path, "r") as file:
        members = {key.replace("/", "."): item for key, item in hdf5.list_members(file).items()}
        shapes = {
            key: get_shape(key)
            for key, member in members.items()
            if not key.startswith("#") and "MATLAB_sparse" not in member.parent.attrs
        }
        name = variables.select_variable(name and name.replace("/", "."), shapes)
        if (shape := shapes[name]) is None:
            raise _make_class_error(name, get_class(name))
        attributes = members[name].attrs
        metadata = variables.read_metadata(shapes, load_metadata, len(shape), name)
        metadata |= variables.read_metadata(attributes, attributes.get, len(shape))
        if "MATLAB_sparse" in attributes:
            # A matrix of zeros has neither values nor row indices.
            values, rows, pointers = (
                load(key) if key in members else np.zeros(0)
                for key in (f"{name}.data", f"{name}.ir", f"{name}.jc")
            )
            values = values.astype(bool) if get_class(name) == "logical" else values
            return _wrap_array(scipy.sparse.csc_array((values, rows, pointers), shape), metadata)
        data = hdf5.open_dataset(path, members[name])
        if get_class(name) == "logical":
            metadata["dtype"] = np.dtype(bool)
    for axis in range(data.ndim):  # HDF5 stores MATLAB's axes in reverse order
        data = data.moved(-1, axis)
    return dataclasses.replace(data, **metadata)


def _update_hdf5(file: BinaryIO, target: Target, data: Data) -> None:
    from pycsx.io.formats import hdf5

    values = data.values.astype(np.float32) if data.dtype == np.float16 else data.values
    class_name = next(key for key, dtype in _DTYPES.items() if dtype == values.real.dtype.name)
    stored = np.atleast_2d(values.T.astype(np.uint8) if class_name == "logical" else values.T)
    if stored.dtype.kind == "c":
        stored = np.rec.fromarrays([stored.real, stored.imag], names=hdf5.COMPLEX_FIELDS)
    with hdf5.open_output(file, target) as output:
        dataset = hdf5.create_dataset(output, target.name, stored.shape, stored.dtype)
        dataset[...] = stored
        dataset.attrs.update(variables.get_metadata(data), MATLAB_class=np.bytes_(class_name))


def _make_class_error(name: str, class_name: str) -> FileError:
    return FileError(f"expected an array of numbers, but {name} is a MATLAB {class_name}")

"""Read an array from any supported format."""

import dataclasses
import os
import re
from pathlib import Path

from pycsx._core.files import PathLike
from pycsx.io.data import Box, Data, Values
from pycsx.io.formats import BY_SUFFIX
from pycsx.io.limits import FileError, check_dtype, wrap_file_errors

_NAMED_SPEC = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, BY_SUFFIX))})):(.+)", re.IGNORECASE)


def read(spec: PathLike, *, labels: bool = False) -> Data:
    """Open the array in a file. The suffix determines the format.

    Args:
        spec: A path, or `path:name` to select a variable, a column, a lead or an image.
        labels: Whether to accept an array of strings.

    Returns:
        The array in the file's own axis order. The values of .npy, .cfl, HDF5, WAV and WFDB files
        are read only when they are sliced.

    Raises:
        FileNotFoundError: If the path is not a regular file.
        FileError: If the file is damaged, ambiguous, unsupported or past a size limit.
    """
    source, (path, name) = os.fspath(spec), _resolve_spec(spec)
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "there is no such file"
        raise FileNotFoundError(f"{path}: {cause}")
    if (file_format := BY_SUFFIX.get(path.suffix.lower())) is None:
        raise FileError(f"{path}: expected a name that ends in one of {' '.join(BY_SUFFIX)}")
    with wrap_file_errors(source, file_format.title):
        if not path.stat().st_size:
            raise FileError("the file is empty")
        if name is not None and not (file_format.has_variables or file_format.has_parts):
            raise FileError(f"a {file_format.title} file holds one array; omit :{name}")
        # An absolute path stays valid for lazy reads after the working directory changes.
        data: Data = file_format.module.read_array(path.absolute(), name)
        check_dtype(data.dtype, allow_text=labels)

    def fetch(box: Box) -> Values:
        with wrap_file_errors(source, file_format.title):
            return data.fetch(box)

    return dataclasses.replace(data, dtype=data.dtype.newbyteorder("="), fetch=fetch, source=source)


def files(spec: PathLike) -> list[Path]:
    """List the files that `read(spec)` opens.

    Args:
        spec: A path, or `path:name`.

    Returns:
        The path, and a .cfl file's header or a WFDB record's segment headers and signal files.

    Raises:
        FileError: If a WFDB header is invalid.
    """
    path, _ = _resolve_spec(spec)
    file_format = BY_SUFFIX.get(path.suffix.lower())
    if not (file_format and file_format.companion_suffix and path.is_file()):
        return [path]
    with wrap_file_errors(os.fspath(spec), file_format.title):
        return [path, *file_format.module.list_record_files(path.absolute())]


def list_input_files(*specs: PathLike | None) -> list[Path]:
    """List the files that reading all `specs` opens. None is skipped."""
    return [path for spec in specs if spec for path in files(spec)]


def split_spec(spec: PathLike) -> tuple[Path, str | None]:
    """Split `path:name` into the path and the name, which is None if absent."""
    text = os.fspath(spec)
    if Path(text).exists() or not (match := _NAMED_SPEC.fullmatch(text)):
        return Path(text), None
    return Path(match[1]), match[2]


def get_format_title(spec: PathLike) -> str | None:
    """Return the title of the format that the suffix of `spec` names, or None if there is none."""
    file_format = BY_SUFFIX.get(split_spec(spec)[0].suffix.lower())
    return file_format.title if file_format else None


def _resolve_spec(spec: PathLike) -> tuple[Path, str | None]:
    """As `split_spec`, but map a record's name or its companion file to its main file."""
    path, name = split_spec(spec)
    if path.suffix.lower() not in BY_SUFFIX:
        for suffix, file_format in BY_SUFFIX.items():
            if companion := file_format.companion_suffix:
                main_path = Path(os.fspath(path).removesuffix(companion) + suffix)
                if main_path.is_file():
                    return main_path, name
    return path, name

"""Atomic file writes."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pycsx._core.interrupts import remove_on_exit

type PathLike = str | os.PathLike[str]


def check_output(path: PathLike, *inputs: PathLike | None) -> None:
    """Raise if `path` cannot be written or is the same file as one of `inputs`."""
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {target.parent}")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it exists and is not a regular file")
    for source in map(Path, filter(None, inputs)):
        both_exist = source.exists() and target.exists()
        if source.samefile(target) if both_exist else source.resolve() == target.resolve():
            raise ValueError(f"the output {path} is also an input; choose another name")


@contextlib.contextmanager
def create_temporary_path(sibling: Path) -> Iterator[Path]:
    """Yield an unused path in the directory of `sibling`.

    A file at that path is removed when the block exits or a signal terminates the process.
    """
    path = sibling.absolute().with_name(f".pycsx-{os.urandom(8).hex()}.part")
    with remove_on_exit(path):
        yield path


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path` if the block exits without an exception."""
    check_output(path)
    target = Path(path).resolve()
    try:
        with create_temporary_path(target) as temporary_path:
            with temporary_path.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error

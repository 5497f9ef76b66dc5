"""Live input and output over pipes."""

import os
import select
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from pycsx._core.arguments import NumPyArray
from pycsx._core.interrupts import DeferredSignal

type Endpoint = Path | BinaryIO
INPUT_STREAM_NAME = "standard input"
# After a signal, a second one this many seconds later ends a process whose reader has stalled.
STALLED_OUTPUT_TIMEOUT = 5.0
_BYTES_PER_READ = 1 << 20  # at least the capacity of a pipe, so that one read empties it
_POLL_INTERVAL = 0.1


def iter_chunks(source: BinaryIO, deferred: DeferredSignal, grace_period: float) -> Iterator[bytes]:
    """Yield bytes as they arrive, until the end of the input or `grace_period` after a signal.

    Ctrl-C reaches every process of a shell pipeline, so the writer may still be flushing.
    """
    deadline, is_last_read = None, False
    while not is_last_read:
        if deferred.number is not None:
            deadline = deadline or time.monotonic() + grace_period
            is_last_read = time.monotonic() >= deadline
        if select.select([source], [], [], _POLL_INTERVAL)[0]:
            if not (chunk := os.read(source.fileno(), _BYTES_PER_READ)):
                return
            yield chunk


def check_binary_output(output: BinaryIO) -> None:
    if output.isatty():
        raise ValueError("the output is binary; send it to a pipe or a file, not a terminal")


def write_chunks(chunks: Iterable[bytes], output: BinaryIO) -> None:
    for chunk in filter(None, chunks):
        output.write(chunk)
        output.flush()


def interleave_leads(samples: NumPyArray) -> bytes:
    """Return samples `[leads, n]` or `[n]` as little-endian bytes, with time as the outer axis."""
    return samples.T.astype(samples.dtype.newbyteorder("<"), copy=False).tobytes()

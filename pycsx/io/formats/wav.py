"""WAV files."""

import io
import math
import struct
from collections.abc import Buffer
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from pycsx.io.data import Box, Data, Values
from pycsx.io.formats import Target
from pycsx.io.limits import FileError, check_decoded_size

_BIT_DEPTHS = {"PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}
_SUBTYPES = {"uint8": "PCM_U8", "int16": "PCM_16", "int32": "PCM_32", "float64": "DOUBLE"}
_MAX_RIFF_BYTES, _MAX_CHANNELS = (1 << 32) - (1 << 16), 1024
_RF64_DATA_SIZE_OFFSET = 28


class _PatchedFile(io.FileIO):
    """A read-only file in which `patch` replaces the bytes at `offset`."""

    def __init__(self, path: Path, offset: int, patch: bytes) -> None:
        super().__init__(path)
        self._patch = dict(enumerate(patch, offset))

    def readinto(self, buffer: Buffer, /) -> int:
        start, count = self.tell(), super().readinto(buffer) or 0
        for offset, byte in self._patch.items():
            if start <= offset < start + count:
                memoryview(buffer)[offset - start] = byte
        return count


def read_array(path: Path, name: None) -> Data:
    """Open the samples for lazy reading, as floats of shape `[time]` or `[time, channels]`."""
    size_offset, size_field = _read_data_size(path)
    with _PatchedFile(path, size_offset, size_field) as file:
        info = soundfile.info(file)
    check_decoded_size(path.stat().st_size, info.frames * info.channels)
    if info.subtype.startswith(("ALAC", "GSM", "G72", "MPEG", "NMS")):
        raise FileError(f"expected PCM or floating-point samples, got {info.subtype_info}")
    bit_depth, is_mono = _BIT_DEPTHS.get(info.subtype), info.channels == 1
    dtype = np.dtype(np.float64 if info.subtype in ("DOUBLE", "PCM_32") else np.float32)

    def fetch(box: Box) -> Values:
        start, stop = box[0].start, box[0].stop
        # libsndfile reads a path faster than a Python file object.
        with _PatchedFile(path, size_offset, size_field) as file:
            source = file if size_field else str(path)
            block: Values = soundfile.read(source, start=start, stop=stop, dtype=dtype.name)[0]
        if len(block) != stop - start:
            raise FileError("it is truncated: shorter than its header declares")
        return block if is_mono else block[:, box[1]]

    return Data(
        (info.frames,) if is_mono else (info.frames, info.channels),
        dtype,
        fetch,
        rate=float(info.samplerate),
        gain=(2.0 ** (bit_depth - 1),) * info.channels if bit_depth else None,
        offset=(128.0 * (bit_depth == 8),) * info.channels if bit_depth else None,
        time_axis=0,
    )


def check_array(data: Data) -> None:
    """Require a shape, rate and dtype that WAV supports."""
    if data.ndim > 2 or not 0 < math.prod(data.shape[1:]) <= _MAX_CHANNELS:
        raise FileError(f"expected up to {_MAX_CHANNELS} channels, got shape {data.shape}")
    if not (data.rate and 1 <= data.rate < 1 << 31 and abs(data.rate - round(data.rate)) <= 1e-6):
        raise FileError(f"rate must be an integer for a WAV file, got {data.rate}")
    if data.dtype.kind != "f" and data.dtype.name not in _SUBTYPES:
        raise FileError(f"expected floats, uint8, int16 or int32, got {data.dtype}")


def write_array(file: BinaryIO, target: Target, data: Data) -> None:
    """Write integers as PCM samples, and floats as floats so that none is clipped."""
    channel_count = math.prod(data.shape[1:])
    subtype = _SUBTYPES.get(data.dtype.name, "FLOAT")
    container = "WAV" if data.size * data.dtype.itemsize < _MAX_RIFF_BYTES else "RF64"
    try:
        with soundfile.SoundFile(
            file.name, "w", round(data.rate or 0), channel_count, subtype, format=container
        ) as sound:
            for block in data.blocks():
                if subtype == "PCM_U8":
                    block = (block.astype(np.int16) - 128) << 8
                sound.write(block.astype(np.float32, copy=False) if subtype == "FLOAT" else block)
    except (soundfile.SoundFileError, AssertionError) as error:  # it asserts on a short write
        raise OSError(f"the write failed; is the disk full? {error}") from error


def _read_data_size(path: Path) -> tuple[int, bytes]:
    """Validate the size of the data chunk, since libsndfile accepts a truncated file.

    Returns:
        The offset of the size field, and its correct bytes if it holds a placeholder. A program
        that writes to a pipe cannot seek, so it leaves 0 or a value near 2^31 or 2^32 there.
    """
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if (magic := file.read(4)) not in (b"RIFF", b"RIFX", b"RF64"):
            raise ValueError("it does not start with RIFF")
        field = struct.Struct(">I" if magic == b"RIFX" else "<I")
        riff_size = field.unpack_from(file.read(8))[0]
        while file.read(4) != b"data":
            chunk_size = field.unpack(file.read(4))[0]
            file.seek(chunk_size + chunk_size % 2, io.SEEK_CUR)
        offset, available = file.tell(), file_size - file.tell() - field.size
        if magic == b"RF64":
            offset, field = file.seek(_RF64_DATA_SIZE_OFFSET), struct.Struct("<Q")
        size = field.unpack(file.read(field.size))[0]
    is_maximal = magic != b"RF64" and (0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFFFF00)
    if (is_maximal or not size) and (size > available or riff_size + 8 != file_size):
        return offset, field.pack(available)
    if size > available:
        raise FileError(
            f"it is truncated: its header declares {size} bytes of samples, and it has {available}"
        )
    return offset, b""

"""PhysioNet's WFDB records."""

import bisect
import collections
import contextlib
import itertools
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import wfdb

from pycsx._core.files import atomic_write
from pycsx._core.interrupts import defer_signals
from pycsx.io.data import Box, Data, Values
from pycsx.io.formats import Target
from pycsx.io.formats.variables import find_name, format_names, list_names_and_units
from pycsx.io.limits import FileError, check_decoded_size

# Bytes per sample, or 0 for FLAC. Format 8 stores differences, so it has no random access.
_SAMPLE_BYTES = {"80": 1, "310": 4 / 3, "311": 4 / 3, "212": 1.5, "16": 2, "61": 2, "160": 2}
_SAMPLE_BYTES |= {"24": 3, "32": 4, "508": 0, "516": 0, "524": 0}
_MAX_HEADER_BYTES, _BLOCK_SIZE, _MISSING_SAMPLE = 1 << 20, 1 << 20, -(1 << 31)
_RECORD_LINE = re.compile(rb"(?<![^\r\n])[ \t]*[^#\s][^\r\n]*")


def read_array(path: Path, name: str | None) -> Data:
    """Open all leads, or the lead `name`, for lazy reading as `[time, leads]`."""
    header = _read_header(path)
    if isinstance(header, wfdb.MultiRecord):
        return _read_segments(path, header, name)
    return _read_leads(path, header, _select_leads(header, name))


def list_record_files(path: Path) -> list[Path]:
    """Return the signal files and segment headers that the header at `path` names."""
    header = _read_header(path)
    is_segmented = isinstance(header, wfdb.MultiRecord)
    segments = _read_segment_headers(path, header) if is_segmented else {}
    names = [f"{name}.hea" for name in segments]
    names += [name for part in segments.values() or [header] for name in part.file_name]
    return [path.with_name(name) for name in dict.fromkeys(names) if name != "~"]


def check_target(target: Target) -> None:
    """Require a file name that is a valid record name."""
    if not re.fullmatch(r"[-\w]+\.hea", target.path.name, re.ASCII):
        raise FileError("expected a record name of letters, digits, _ and -, followed by .hea")


def check_array(data: Data) -> None:
    """Require a real recording with a rate."""
    if data.ndim > 2 or not data.size or data.dtype.kind == "c":
        raise FileError(f"expected real leads, got {data.dtype} of shape {data.shape}")
    if data.rate is None:
        raise FileError("rate must be given for a WFDB record, got None")
    list_names_and_units(data)


def write_record(path: Path, data: Data) -> str:
    """Write the header `path` and a .dat file in format 32, and return a note on rounding."""
    lead_count, signal_path = math.prod(data.shape[1:]), path.with_suffix(".dat")
    peaks, checksums = np.zeros(lead_count), np.zeros(lead_count, np.int64)
    for block in data.blocks():
        magnitudes = np.abs(block.reshape(-1, lead_count), dtype=float)
        peaks = np.fmax(peaks, np.fmax.reduce(magnitudes))
    if np.isinf(peaks).any():
        raise FileError(f"cannot write {path}: expected finite values or NaN, got infinity")
    # A power of ten stores integers and short decimals exactly.
    gains = 10.0 ** np.floor(np.log10((2**31 - 1) / np.where(peaks > 1e-290, peaks, 1)))

    def quantize(block: Values) -> Values:
        scaled = np.rint(block.reshape(-1, lead_count) * gains)
        return np.nan_to_num(scaled, nan=_MISSING_SAMPLE).astype("<i4")

    with defer_signals(), atomic_write(path) as file, atomic_write(signal_path) as signal_file:
        for samples in map(quantize, data.blocks()):
            signal_file.write(samples.tobytes())
            checksums += samples.sum(axis=0)
        rate = np.format_float_positional(data.rate or 0, trim="-")
        lines = [f"{path.stem} {lead_count} {rate} {len(data)}"]
        for lead, (name, unit) in enumerate(list_names_and_units(data)):
            # An absent unit would mean mV; NU is WFDB's name for no unit.
            lines.append(
                f"{signal_path.name} 32 {gains[lead]:g}(0)/{'_'.join(unit.split()) or 'NU'} 32 0 "
                f"{quantize(data[:1])[0, lead]} {checksums[lead].astype(np.int16)} 0 {name}"
            )
        file.write("\n".join([*lines, ""]).encode())
        file.flush()  # neither a full disk nor a signal may replace one file without the other
    return f"values are rounded to multiples of {1 / gains.min():g}"


def _get_lead_names(header: Any) -> list[str]:
    return [name or str(index) for index, name in enumerate(header.sig_name)]


def _select_leads(header: Any, name: str | None) -> list[int]:
    names = _get_lead_names(header)
    leads = list(range(len(names))) if name is None else [find_name(name, names, "lead")]
    if len({header.samps_per_frame[lead] for lead in leads}) > 1:
        raise FileError(
            f"its leads ({format_names(names)}) have different sampling rates; "
            "select one by adding :NAME to the file name"
        )
    return leads


def _read_leads(path: Path, header: Any, leads: list[int]) -> Data:
    """Open the `leads` of a single-segment record, and verify their checksums."""
    names, frame_count = _get_lead_names(header), _count_frames(path, header)
    frame_size = header.samps_per_frame[leads[0]]
    if not (frame_size and frame_count and 0 < header.fs < math.inf):
        raise FileError(
            f"expected samples and a rate, got {frame_count * frame_size} at {header.fs} Hz"
        )
    # wfdb can read part of a record only if the header declares its length.
    record_line = f"record {header.n_sig} {header.fs} {frame_count}".encode()
    text = _RECORD_LINE.sub(record_line, path.read_bytes().removeprefix(b"\xef\xbb\xbf"), count=1)

    def read_frames(start: int, stop: int, **options: str) -> Any:
        with _create_temporary_record(
            text, [path.with_name(name) for name in header.file_name]
        ) as record:
            return wfdb.read_record(
                record, layout="expanded", channels=leads, start=start, stop=stop, **options
            ).signals.values

    def fetch(box: Box) -> Values:
        start, skip_count = divmod(box[0].start, frame_size)
        signals = read_frames(start, -(-box[0].stop // frame_size))[box[1]]
        return np.stack(signals).T[skip_count:][: box[0].stop - box[0].start]

    # Checksums are optional, may be 0 as a placeholder, and apply only with a declared length.
    if header.sig_len and any(checksums := [header.checksum[lead] for lead in leads]):
        totals, step = np.zeros(len(leads), np.int64), max(1, _BLOCK_SIZE // len(names))
        for start in range(0, frame_count, step):
            stop = min(start + step, frame_count)
            signals = read_frames(start, stop, kind="digital", signal_alignment="raw")
            totals += [signal.data.sum() for signal in signals]  # includes masked samples
        for lead, total, expected in zip(leads, totals, checksums, strict=True):
            if expected and (int(total) - expected) % (1 << 16):
                raise FileError(
                    f"{header.file_name[lead]} is damaged: lead {names[lead]} fails its checksum"
                )

    return Data(
        (frame_count * frame_size, len(leads)),
        np.dtype(np.float64),
        fetch,
        rate=float(header.fs) * frame_size,
        units=tuple(header.units[lead] for lead in leads),
        channels=tuple(names[lead] for lead in leads),
        gain=tuple(float(header.adc_gain[lead]) for lead in leads),
        offset=tuple(float(header.baseline[lead]) for lead in leads),
        time_axis=0,
    )


def _read_segments(path: Path, header: Any, name: str | None) -> Data:
    """Concatenate the segments of a record. Null segments and absent leads are NaN."""
    headers = _read_segment_headers(path, header)
    layout = next(iter(headers.values()))
    leads = _select_leads(layout, name)
    names, frame_size = _get_lead_names(layout), layout.samps_per_frame[leads[0]]
    bounds = [0, *itertools.accumulate(length * frame_size for length in header.seg_len)]
    stored_size = sum(file.stat().st_size for file in list_record_files(path) if file.is_file())
    check_decoded_size(stored_size, bounds[-1] * len(leads))
    if header.sig_len and header.sig_len != sum(header.seg_len):
        raise FileError(f"its segments have {sum(header.seg_len)} of {header.sig_len} samples")
    segments: dict[str, tuple[list[int], Data]] = {}  # the output columns and values of each
    units: dict[int, str] = {}
    for key, length in dict.fromkeys(zip(header.seg_name, header.seg_len, strict=True)):
        if key == "~" or not length:
            continue
        own_names = _get_lead_names(headers[key])
        columns = [column for column, lead in enumerate(leads) if names[lead] in own_names]
        if not columns:
            continue
        own_leads = [
            lead if own_names == names else find_name(names[lead], own_names, "lead")
            for lead in (leads[column] for column in columns)
        ]
        data = _read_leads(path.with_name(f"{key}.hea"), headers[key], own_leads)
        if (len(data), data.rate) != (length * frame_size, header.fs * frame_size):
            raise FileError(f"segment {key} does not have {length} samples at {header.fs} Hz")
        for column, unit in zip(columns, data.units or (), strict=True):
            if units.setdefault(column, unit) != unit:
                raise FileError(f"segment {key} changes a unit from {units[column]} to {unit}")
        segments[key] = columns, data

    def fetch(box: Box) -> Values:
        start, stop = box[0].start, box[0].stop
        block = np.full((stop - start, len(leads)), np.nan)
        for index in range(bisect.bisect(bounds, start) - 1, bisect.bisect_left(bounds, stop)):
            if header.seg_name[index] in segments:
                (columns, data), first = segments[header.seg_name[index]], bounds[index]
                part = data[max(start - first, 0) : stop - first]
                block[max(first - start, 0) :][: len(part), columns] = part
        return block[:, box[1]]

    return Data(
        (bounds[-1], len(leads)),
        np.dtype(np.float64),
        fetch,
        rate=float(header.fs) * frame_size,
        units=tuple(units.get(column, layout.units[lead]) for column, lead in enumerate(leads)),
        channels=tuple(names[lead] for lead in leads),
        time_axis=0,
    )


@contextlib.contextmanager
def _create_temporary_record(
    header_text: bytes, signal_paths: Sequence[Path] = ()
) -> Iterator[str]:
    """Yield a temporary record with this header and with links to the signal files.

    wfdb opens paths through fsspec, which interprets characters such as `::` in directory names.
    """
    with tempfile.TemporaryDirectory(prefix="pycsx-") as directory:
        Path(directory, "record.hea").write_bytes(header_text)
        for path in set(signal_paths):
            Path(directory, path.name).symlink_to(path)
        yield f"{directory}/record"


def _read_header(path: Path) -> Any:
    if (size := path.stat().st_size) > _MAX_HEADER_BYTES:
        raise FileError(f"expected a header of up to {_MAX_HEADER_BYTES:,} bytes, got {size:,}")
    with _create_temporary_record(path.read_bytes()) as record:
        header = wfdb.rdheader(record)
    if not isinstance(header, wfdb.MultiRecord):
        described_count = len(header.file_name or ())
        if not header.n_sig or described_count != header.n_sig:
            raise FileError(f"it declares {header.n_sig} leads and describes {described_count}")
    return header


def _read_segment_headers(path: Path, header: Any) -> dict[str, Any]:
    """Return the header of each segment by name, in order. The first one lists all leads."""
    names = [name for name in dict.fromkeys(header.seg_name) if name != "~"]
    if missing := [name for name in names if not path.with_name(f"{name}.hea").is_file()]:
        raise FileError(f"the header of segment {missing[0]} is not in its directory")
    return {name: _read_header(path.with_name(f"{name}.hea")) for name in names}


def _count_frames(path: Path, header: Any) -> int:
    """Return the length of a single-segment record, after validating its signal files."""
    frame_bytes: collections.Counter[str] = collections.Counter()
    data_bytes: dict[str, int] = {}
    for lead, (name, code) in enumerate(zip(header.file_name, header.fmt, strict=True)):
        if code not in _SAMPLE_BYTES:
            raise FileError(f"expected a format among {format_names(_SAMPLE_BYTES)}, got {code}")
        if Path(name).name != name or not (path.parent / name).is_file():
            raise FileError(f"its signal file {name} is not in its directory")
        file_size, frame_size = path.with_name(name).stat().st_size, header.samps_per_frame[lead]
        frame_bytes[name] += frame_size * _SAMPLE_BYTES[code]
        data_bytes.setdefault(name, max(0, file_size - (header.byte_offset[lead] or 0)))
        frame_count = (header.sig_len or 0) + (header.skew[lead] or 0)
        check_decoded_size(file_size, frame_count * frame_size)
    counts = {
        name: int(data_bytes[name] / size + 1e-6) for name, size in frame_bytes.items() if size
    }
    for name, count in counts.items():
        if count < (header.sig_len or 0):
            raise FileError(f"{name} is truncated: it holds {count} of {header.sig_len} samples")
    return header.sig_len or min(counts.values(), default=0)

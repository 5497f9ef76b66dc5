"""Encoding of a recording, a live stream of raw samples, or a file of signals or images."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pycsx import io
from pycsx._core.arguments import Device
from pycsx._core.files import atomic_write, check_output
from pycsx._core.interrupts import DeferredSignal, defer_signals
from pycsx._core.warn import emit_warning
from pycsx.io.reading import get_format_title
from pycsx.models import DeepCodec2d
from pycsx.pipelines import pipes
from pycsx.pipelines.arguments import (
    ProgressCallback,
    check_image_rows,
    ignore_progress,
    prefix_errors_with_path,
    require_if_given,
)
from pycsx.pipelines.images import encode_images
from pycsx.pipelines.plain_measurements import encode_signals
from pycsx.serialization import load
from pycsx.telemetry import Report, StreamEncoder
from pycsx.telemetry.recordings import RecordingEncoder, as_recording, move_time_last

_GRACE_PERIOD = 0.5
_FILE_SIGNATURES = (b"\x93NUMPY", b"RIFF", b"MATLAB")


@dataclasses.dataclass
class EncodeResult:
    """What `encode_file` wrote.

    Attributes:
        report: The size and the errors. For plain measurements, each signal counts as a lead.
        signal_shape: For plain measurements or images, the shape of the input.
        measurement_shape: For plain measurements or images, the shape of the measurements.
        psnr: For images, the PSNR in dB. The peak is 255 for 8-bit pixels, and else their range.
    """

    report: Report
    signal_shape: tuple[int, ...] | None = None
    measurement_shape: tuple[int, ...] | None = None
    psnr: float | None = None


def encode_file(
    signals: pipes.Endpoint,
    model: Path,
    output: pipes.Endpoint,
    *,
    max_error: float | None = None,
    floor: float | None = None,
    noise: float | None = None,
    rate: float | None = None,
    units: str | None = None,
    dtype: str | None = None,
    leads: int | None = None,
    columns: bool | None = None,
    device: Device = "cpu",
    on_progress: ProgressCallback = ignore_progress,
) -> EncodeResult:
    """Compress a recording or images, or write plain measurements if `output` is an array file.

    A live stream cannot be read again, so whatever ends it, the output keeps the samples that
    arrived. A termination signal, such as Ctrl-C, ends it normally.

    Args:
        signals: A file, or a binary stream of little-endian samples with interleaved leads.
        model: The model file.
        output: A `.csx` file, a binary stream, or an array file in a lossless format.
        max_error: The upper bound on each frame's PRD in percent.
        floor: The error floor, as for `telemetry.StreamEncoder`.
        noise: The PRD in percent that quantization adds.
        rate: The sampling rate in Hz, if the input does not store it.
        units: The units, if the input does not store them.
        dtype: The dtype of a stream's samples.
        leads: The number of leads in a stream.
        columns: Whether signals are the file's columns, if the shapes are ambiguous.
        device: The device to compute on.
        on_progress: Called with the fraction of an input file that each batch completes.

    Returns:
        The size and the errors.

    Raises:
        ValueError: If the arguments conflict, the input does not suit the model, or the output
            format is lossy.
    """
    is_file = isinstance(signals, Path)
    require_if_given(not is_file, "a stream of raw samples", dtype=dtype, leads=leads)
    recording_options = {
        "max_error": max_error,
        "floor": floor,
        "noise": noise,
        "rate": rate,
        "units": units,
    }
    is_plain = isinstance(output, Path) and get_format_title(output) is not None
    if not isinstance(output, Path):
        pipes.check_binary_output(output)
    elif not is_plain:
        check_output(output, model, *(io.files(signals) if isinstance(signals, Path) else ()))
    elif isinstance(signals, Path):
        require_if_given(False, "a .csx output", **recording_options)
        io.check_output(output, model, signals, exact=True)
    else:
        raise ValueError(f"`output` must be a .csx file or a stream for raw samples, got {output}")

    codec = load(model, device)
    if isinstance(codec, DeepCodec2d):
        require_if_given(False, "a model for recordings, not images", **recording_options)
        require_if_given(columns is None, "a 1-D model", columns=True)
        if not (isinstance(signals, Path) and isinstance(output, Path)):
            raise ValueError("an image codec reads and writes files, got a stream")
        *shapes, report, psnr = encode_images(signals, codec, output, on_progress)
        return EncodeResult(report, shapes[0], shapes[1], psnr)
    if isinstance(signals, Path) and not (is_plain and len(codec.signal_shape or ()) > 1):
        check_image_rows(signals, columns)
    if isinstance(signals, Path) and isinstance(output, Path) and is_plain:
        *shapes, report = encode_signals(signals, codec, output, columns, on_progress)
        return EncodeResult(report, shapes[0], shapes[1])
    if isinstance(signals, Path):
        with prefix_errors_with_path(signals):
            data = as_recording(move_time_last(io.read(signals), columns), rate, units)
            recording_encoder = RecordingEncoder(data, codec, max_error, floor, noise)
            packets = recording_encoder.iter_packets(
                lambda count: on_progress(count / data.shape[-1])
            )
            if isinstance(output, Path):
                with atomic_write(output) as file:
                    file.writelines(packets)
            else:
                pipes.write_chunks(packets, output)
        return EncodeResult(recording_encoder.report)
    with prefix_errors_with_path(pipes.INPUT_STREAM_NAME):
        if dtype is None:
            raise ValueError("raw samples need a `dtype`")
        encoder = StreamEncoder(
            codec,
            leads,
            rate=rate,
            units=units,
            dtype=dtype,
            max_error=max_error,
            floor=floor,
            noise=noise,
        )
        _Capture(signals, np.dtype(dtype).newbyteorder("<"), leads, encoder).write(output)
    return EncodeResult(encoder.report)


@dataclasses.dataclass
class _Capture:
    """Encodes a live stream. Errors are raised only after the output has been completed."""

    source: BinaryIO
    dtype: np.dtype[Any]
    leads: int | None
    encoder: StreamEncoder
    error: Exception | None = None
    remainder: bytes = b""  # an incomplete sample

    def write(self, output: pipes.Endpoint) -> None:
        with defer_signals() as deferred:
            if isinstance(output, Path):
                self._write_file(self._iter_packets(deferred), output)
            else:
                deferred.timeout = pipes.STALLED_OUTPUT_TIMEOUT
                pipes.write_chunks(self._iter_packets(deferred), output)
            deferred.is_handled = True
        if self.error:
            raise self.error
        if self.remainder:
            message = f"the input ended {len(self.remainder)} bytes into a sample"
            emit_warning(UserWarning(f"{message}; check `dtype` and `leads`"))

    def _iter_packets(self, deferred: DeferredSignal) -> Iterator[bytes]:
        yield self.encoder.header
        sample_size, has_samples = self.dtype.itemsize * (self.leads or 1), False
        try:
            for chunk in pipes.iter_chunks(self.source, deferred, _GRACE_PERIOD):
                if not has_samples and chunk.startswith(_FILE_SIGNATURES):
                    raise ValueError(
                        "expected raw samples, got a file with a header; pass its name"
                    )
                data = self.remainder + chunk
                end = len(data) - len(data) % sample_size
                samples, self.remainder = np.frombuffer(data[:end], self.dtype), data[end:]
                yield self.encoder.push(
                    samples.reshape(-1, self.leads).T if self.leads else samples
                )
                has_samples = True
        except Exception as error:
            if not has_samples:
                raise
            self.error = error
        yield self.encoder.finish()

    def _write_file(self, packets: Iterator[bytes], path: Path) -> None:
        with atomic_write(path) as file:
            for index, packet in enumerate(packets):
                try:
                    while packet:  # unbuffered, so that a full disk cannot fail the final flush
                        packet = packet[os.write(file.fileno(), packet) :]
                except OSError as error:
                    if not index:
                        raise
                    message = (
                        f"{error.strerror}; the file is truncated, so decode it with `partial`"
                    )
                    self.error = OSError(error.errno, f"cannot write {path}: {message}")
                    break

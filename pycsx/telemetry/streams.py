"""Incremental encoding and decoding of one recording."""

import dataclasses
import math
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from pycsx._core.arguments import Array, NumPyArray, as_tensor, validate_integer
from pycsx._core.warn import emit_warning
from pycsx.models import Model, Prepared
from pycsx.telemetry.blocks import BATCH_VALUES, BlockDecoder
from pycsx.telemetry.container import MAX_BLOCK_VALUES, Block, Header
from pycsx.telemetry.entropy_coding import load_coder, pack_symbols
from pycsx.telemetry.frame_model import get_frame_model
from pycsx.telemetry.frames import FrameEncoder
from pycsx.telemetry.parser import Parser
from pycsx.telemetry.report import GapWarning, Report
from pycsx.telemetry.units import (
    DYNAMIC_RANGE,
    broadcast_labels,
    compute_floors,
    validate_positive,
    validate_rate,
)

_DEFAULT_NOISE = 3.5
_MIN_PRD, _MAX_PRD = 0.01, 100
_ID_BYTES = 8
_MAX_DOT_SIZE = 8192  # BLAS starts threads for longer vectors


@dataclasses.dataclass(slots=True)
class _EncoderState:
    """Calls modify a copy and commit it with one assignment, so exceptions have no effect."""

    report: Report
    buffer: NumPyArray  # [leads, frame]: the incomplete frame
    # [leads, 2]: the state of each lead's running geometric mean of frame deviations, which
    # replaces the unit conversion for a model that stores no units. Empty for fixed floors.
    scale_estimate: NumPyArray
    buffered_count: int = 0
    next_frame: int = 0
    is_finished: bool = False

    def copy(self) -> _EncoderState:
        """The buffer is shared: it is replaced, not modified, until the copy is committed."""
        report, estimate = Report(**vars(self.report)), self.scale_estimate.copy()
        return _EncoderState(report, self.buffer, estimate, self.buffered_count, self.next_frame)


class StreamEncoder:
    """Encodes chunks of samples into packets. Send `header` first and `finish()` last.

    NaN and masked samples are stored as missing. So are infinite samples and those above
    `max_magnitude`, with one `GapWarning`. A call that raises, `KeyboardInterrupt` included,
    leaves the encoder unchanged, so `finish` still completes a valid stream.

    Args:
        model: A model trained on frames, as by `telemetry.train`. The encoder copies it.
        leads: The number of leads for chunks `[leads, n]`, or None for chunks `[n]`.
        rate: The sampling rate in Hz. Required if the model stores one.
        units: The units of all leads or of each. Required if the model stores units.
        channels: The name of each lead.
        dtype: The dtype of the chunks. Samples decode to float32 if that represents it exactly,
            and otherwise to float64.
        max_error: The upper bound on each frame's PRD in percent, from 0.01 to 100.
        floor: The lower bound, in the recording's units, on the standard deviation that a frame's
            error is relative to. Default: 5% of that of a typical training frame. If the model
            stores no units and a lead is over 5 times smaller than that frame, 5% of its own.
        noise: The PRD in percent that quantizing the measurements adds. Default: 3.5, or half of
            `max_error` if that is less.

    Attributes:
        header: The bytes to send before the first packet.
        block: The number of samples per block. Chunks of a multiple of it compress best.
        max_magnitude: The largest sample magnitude that can be encoded.

    Raises:
        ValueError: If an argument is out of range, or `rate` or `units` do not match the model's.
        TypeError: If `model` is not a model with real measurements, or `dtype` is not real.
    """

    def __init__(
        self,
        model: Model | Prepared,
        leads: int | None = None,
        *,
        rate: float | None = None,
        units: str | Sequence[str] | None = None,
        channels: Sequence[str] | None = None,
        dtype: npt.DTypeLike = np.float64,
        max_error: float | None = None,
        floor: float | None = None,
        noise: float | None = None,
    ) -> None:
        load_coder()  # if it is missing, fail before any samples arrive
        frame_model = get_frame_model(model)
        leads = None if leads is None else validate_integer(leads, "leads")
        row_count = leads or 1
        max_leads = MAX_BLOCK_VALUES // max(frame_model.frame_length, frame_model.measurement_count)
        if row_count > max_leads:
            raise ValueError(
                f"leads must be at most {max_leads}, with time as the last axis, got {row_count}"
            )
        self._dtype = np.promote_types(dtype, np.float32)
        if self._dtype not in (np.float32, np.float64):
            raise TypeError(f"dtype must be real, of at most 64 bits, got {np.dtype(dtype)}")
        if max_error is not None:
            max_error = validate_positive(max_error, "`max_error`, in percent,", _MIN_PRD, _MAX_PRD)
        if noise is None:
            noise = min(_DEFAULT_NOISE, (max_error or np.inf) / 2)
        noise = validate_positive(noise, "`noise`, in percent,", _MIN_PRD / 2, _MAX_PRD)
        lead_units = broadcast_labels(units, row_count, "units")
        self._header = Header(
            model=frame_model.fingerprint,
            frame=frame_model.frame_length,
            measurements=frame_model.measurement_count,
            leads=leads,
            dtype=self._dtype.name,
            step=frame_model.compute_step(noise),
            max_error=max_error,
            rate=validate_rate(frame_model.metadata.get("rate"), rate),
            floors=compute_floors(frame_model.metadata, lead_units, floor, row_count),
            units=lead_units,
            channels=broadcast_labels(channels, row_count, "channels"),
            rotated=frame_model.is_rotated,
            id=secrets.token_hex(_ID_BYTES),
        )
        self._encoder = FrameEncoder(frame_model, self._header)
        self.header = self._header.packed
        self.block = (
            max(1, BATCH_VALUES // (row_count * frame_model.frame_length))
            * frame_model.frame_length
        )
        self.max_magnitude = DYNAMIC_RANGE * min(self._header.floors)
        self._lead_shape = () if leads is None else (leads,)
        self._state = _EncoderState(
            Report(bytes=len(self.header)),
            np.empty((row_count, frame_model.frame_length)),
            np.zeros((row_count if floor is None and units is None else 0, 2)),
        )

    @property
    def report(self) -> Report:
        """The errors and sizes of the frames encoded so far."""
        return self._state.report

    def push(self, chunk: Array) -> bytes:
        """Encode the next samples.

        Args:
            chunk: Samples of shape `[leads, n]`, or `[n]` if `leads` is None.

        Returns:
            One packet with the frames that `chunk` completes, or `b""` if there are none.

        Raises:
            ValueError: If `chunk` has the wrong shape, or the stream has finished.
            TypeError: If `chunk` cannot be cast safely to the decoded dtype.
        """
        x, invalid_count = self._validate_chunk(chunk)
        frame_length, buffered_count = self._header.frame, self._state.buffered_count
        total_count = buffered_count + x.shape[1]
        if total_count < frame_length:
            self._state.buffer[:, buffered_count:total_count] = x
            self._state.report.invalid_samples += invalid_count
            self._state.buffered_count = total_count
            return b""
        state, blocks = self._state.copy(), []
        state.report.invalid_samples += invalid_count
        state.buffered_count = total_count % frame_length
        stop = x.shape[1] - state.buffered_count
        for start in range(-buffered_count, stop, self.block):
            part = x[:, max(start, 0) : min(start + self.block, stop)]
            part = np.hstack([state.buffer[:, :buffered_count], part]) if start < 0 else part
            blocks.append(self._encode_block(state, part, part.shape[1]))
        if state.buffered_count:
            state.buffer = np.empty_like(state.buffer)
            state.buffer[:, : state.buffered_count] = x[:, stop:]
        packet = b"".join(blocks)
        self._state = state
        return packet

    def finish(self) -> bytes:
        """End the stream.

        Returns:
            The last packet, which holds the incomplete frame and marks the end of the recording.

        Raises:
            ValueError: If the stream has already finished.
        """
        self._check_not_finished()
        state = self._state.copy()
        state.buffer = state.buffer.copy()
        state.buffer[:, state.buffered_count :], state.is_finished = np.nan, True
        packet = self._encode_block(state, state.buffer, state.buffered_count)
        self._state = state
        return packet

    def _check_not_finished(self) -> None:
        if self._state.is_finished:
            raise ValueError("the stream has finished; create another StreamEncoder")

    def _validate_chunk(self, chunk: Array) -> tuple[NumPyArray, int]:
        """Return the samples `[leads, n]` with invalid ones set to NaN, and the count of those."""
        self._check_not_finished()
        x, invalid_count = as_samples(chunk, "chunk"), 0
        if not x.ndim or x.shape[:-1] != self._lead_shape:
            expected = ", ".join(map(str, (*self._lead_shape, "n")))
            raise ValueError(f"chunk must have shape ({expected}), got {x.shape}")
        if x.dtype != self._dtype and not np.can_cast(x.dtype, self._dtype):
            raise TypeError(f"chunk must have a dtype that {self._dtype} can hold, got {x.dtype}")
        limit = self.max_magnitude
        # One dot product is faster than a minimum and a maximum, and suffices for most chunks.
        is_short = x.dtype.kind == "f" and x.size <= _MAX_DOT_SIZE
        is_bounded = not x.size or (is_short and math.sqrt(np.vdot(x, x)) <= limit / 2)
        if not is_bounded and not -limit <= float(x.min()) <= float(x.max()) <= limit:
            with np.errstate(invalid="ignore"):  # raw input can contain signaling NaNs
                magnitudes = np.abs(x, dtype=np.float64)
            invalid_count = int(np.count_nonzero(magnitudes > limit))
            if invalid_count and not self.report.invalid_samples:
                message = (
                    f"samples that are infinite or above {limit:.3g} in magnitude are stored as "
                    f"missing, got {np.nanmax(magnitudes):.3g}; check their units and dtype"
                )
                emit_warning(GapWarning(message, invalid_count))
            x = np.where(magnitudes <= limit, x, np.nan)
        return x if self._lead_shape else x[None], invalid_count

    def _encode_block(self, state: _EncoderState, x: NumPyArray, sample_count: int) -> bytes:
        header, report, payload = self._header, state.report, b""
        if sample_count:
            symbols, summary = self._encoder.encode(x, state.scale_estimate)
            payload = pack_symbols(symbols, header.frame_format)
            count, error_sum, worst_error, worst_row, corrected_count, flat_count = summary
            lead, frame_index = divmod(int(worst_row), x.shape[1] // header.frame)
            worst_start = (state.next_frame + frame_index) * header.frame
            report.add_summary(int(count), error_sum, worst_error, lead, worst_start)
            report.corrected_frames += int(corrected_count)
            report.flat_frames += int(flat_count)
        packet = Block(header, state.next_frame, sample_count, payload).pack()
        state.next_frame += header.count_frames(sample_count)
        report.samples += len(x) * sample_count
        report.bytes += len(packet)
        return packet


class StreamDecoder:
    """Decodes the bytes of one stream, in chunks of any size. Lost packets decode to NaN.

    Args:
        model: The model that encoded the stream. The decoder copies it.
        partial: Whether a damaged block decodes to NaN, with decoding resumed at the next valid
            block. Otherwise it raises.

    Attributes:
        samples: The number of samples per lead returned so far.
        lost: How many of them are NaN because their block was lost or damaged.
    """

    def __init__(self, model: Model | Prepared, *, partial: bool = False) -> None:
        self._decoder, self._parser = BlockDecoder(model), Parser(partial)
        self.samples = self.lost = 0

    @property
    def header(self) -> Header | None:
        """The stream's header, or None until it has arrived."""
        return self._parser.header

    @property
    def error(self) -> ValueError | None:
        """The first error that `partial=True` suppressed, or None."""
        return self._parser.error

    def push(self, data: bytes) -> list[NumPyArray]:
        """Decode the blocks that `data` completes.

        Args:
            data: The next bytes of the stream. They may end anywhere.

        Returns:
            Consecutive arrays of samples, each `[leads, n]` or `[n]`.

        Raises:
            ValueError: If the stream is for another model, or is damaged and `partial` is false.
                Valid samples before the damage are returned first; the next call then raises.
        """
        blocks, error = self._parse_blocks(data)
        if error and not blocks:
            raise error
        return list(self._decode_blocks(blocks))

    def runs(self, data: bytes) -> Iterator[NumPyArray]:
        """Like `push`, but decode lazily, so that memory does not grow with the size of `data`.

        Args:
            data: The next bytes of the stream.

        Returns:
            An iterator over the arrays that `push` would return.

        Raises:
            ValueError: As in `push`, after the valid samples.
        """
        blocks, error = self._parse_blocks(data)
        yield from self._decode_blocks(blocks)
        if error:
            raise error

    def finish(self) -> list[NumPyArray]:
        """Check that the stream is complete.

        Returns:
            With `partial`, the NaN samples of a damaged last block. Otherwise an empty list.

        Raises:
            ValueError: If the header is incomplete, or the last block is and `partial` is false.
        """
        self._parser.finish()
        return list(self._fill_gap(self._parser.sample_count))

    def _parse_blocks(self, data: bytes) -> tuple[list[Block], ValueError | None]:
        blocks: list[Block] = []
        try:
            blocks.extend(self._parser.feed(data))
        except ValueError as error:
            return blocks, error
        return blocks, None

    def _decode_blocks(self, blocks: list[Block]) -> Iterator[NumPyArray]:
        if not self.samples and self.header:
            self._decoder.check_header(self.header)
        for block, samples in zip(blocks, self._decoder.decode(blocks), strict=True):
            if block.start > self.samples:
                yield from self._fill_gap(block.start)
            self.samples = block.stop
            yield samples

    def _fill_gap(self, stop: int) -> Iterator[NumPyArray]:
        if (length := stop - self.samples) and self.header:
            self.samples, self.lost = stop, self.lost + length
            yield np.full(self.header.get_shape(length), np.nan, self.header.dtype)


def as_samples(values: Array, name: str) -> NumPyArray:
    """Return `values` as a NumPy array, with NaN for masked samples."""
    if isinstance(values, np.ma.MaskedArray):
        # Unlike `fill_masked`, this keeps int16 within the float32 that it decodes to.
        return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
    return values if isinstance(values, np.ndarray) else as_tensor(values, name).numpy(force=True)

"""Decoding of damaged recordings with `partial=True`."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pycsx import telemetry
from pycsx.telemetry.parser import Parser
from tests.telemetry.samples import FRAME_LENGTH, encode_by_frame, make_recording, train_model


@pytest.fixture(scope="module")
def stream():
    return encode_by_frame(make_recording(5 * FRAME_LENGTH + 50, (2,)))


def flip_bits(data, offset, mask):
    return data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :]


def parse_partially(data):
    parser = Parser(partial=True)
    first_frames = [block.first_frame for block in parser.feed(data)]
    parser.finish()
    return first_frames, parser


@pytest.mark.parametrize("index", [0, 2, 5])
def test_any_damaged_byte_loses_only_its_block(stream, index):
    header, packets, expected = stream
    for offset in range(len(packets[index])):
        for mask in (0x01, 0x10, 0xFF):
            damaged = [
                *packets[:index],
                flip_bits(packets[index], offset, mask),
                *packets[index + 1 :],
            ]
            first_frames, parser = parse_partially(header + b"".join(damaged))
            assert first_frames == [frame for frame in range(6) if frame != index]
            assert "damaged" in str(parser.error)
            if (index, offset) != (5, 8):  # the only record of the last frame's length
                assert parser.sample_count == expected.shape[1]


@given(
    index=st.integers(0, 4),
    offset=st.integers(0, 30),
    edit=st.sampled_from(["flip", "insert", "delete"]),
    chunk_size=st.sampled_from([5, 64, 10_000]),
)
def test_damaged_block_decodes_to_a_gap(stream, index, offset, edit, chunk_size):
    header, packets, expected = stream
    packet, expected = packets[index], expected.copy()
    packet = {
        "flip": flip_bits(packet, offset, 0x04),
        "insert": packet[: offset + 1] + b"\xa5" * 7 + packet[offset + 1 :],
        "delete": packet[:offset] + packet[offset + 13 :],
    }[edit]
    data = header + b"".join([*packets[:index], packet, *packets[index + 1 :]])
    expected[:, index * FRAME_LENGTH : (index + 1) * FRAME_LENGTH] = np.nan
    with pytest.warns(telemetry.GapWarning) as caught:
        decoded = telemetry.decode(data, train_model(), partial=True)
    assert [warning.message.count for warning in caught] == [FRAME_LENGTH]
    np.testing.assert_allclose(decoded.values, expected, atol=1e-5)

    # A live decoder must not wait for the bytes that a damaged size field claims.
    decoder = telemetry.StreamDecoder(train_model(), partial=True)
    chunks = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
    runs = [run for chunk in chunks for run in decoder.push(chunk)]
    np.testing.assert_allclose(np.hstack(runs), expected, atol=1e-5)
    assert (decoder.finish(), decoder.lost) == ([], FRAME_LENGTH)


@pytest.mark.parametrize("offset", [0, 4, 6, 7, 9, 30])
def test_one_damaged_header_byte_is_corrected(stream, offset):
    header, packets, expected = stream
    data = flip_bits(header, offset, 0x41) + b"".join(packets)
    with pytest.warns(telemetry.GapWarning, match="header was corrected"):
        decoded = telemetry.decode(data, train_model(), partial=True)
    np.testing.assert_allclose(decoded.values, expected, atol=1e-5)


@pytest.mark.parametrize(
    "pattern",
    [bytes(12), struct.pack("<III", 400_000, 1, 1000 * FRAME_LENGTH)],
    ids=["zeros", "prefixes"],
)
def test_resynchronization_does_linear_work(stream, monkeypatch, pattern):
    header, packets, _ = stream
    sizes, crc32 = [], zlib.crc32
    monkeypatch.setattr(
        zlib, "crc32", lambda data, *seed: sizes.append(len(data)) or crc32(data, *seed)
    )
    garbage = pattern * 80_000 + bytes(500_000)
    assert parse_partially(header + garbage + b"".join(packets[1:]))[0] == [1, 2, 3, 4, 5]
    assert len(sizes) < len(garbage) / 12
    assert sum(sizes) < (1 << 26) + 70 * len(garbage)


def test_push_returns_valid_samples_before_it_raises(stream):
    header, packets, expected = stream
    decoder = telemetry.StreamDecoder(train_model())
    (run,) = decoder.push(header + packets[0] + flip_bits(packets[1], 20, 1))
    np.testing.assert_allclose(run, expected[:, :FRAME_LENGTH], atol=1e-5)
    for call in (lambda: decoder.push(packets[2]), decoder.finish):
        with pytest.raises(ValueError, match="checksum of a block"):
            call()

import copy
import gc
import itertools
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx import telemetry
from pycsx.telemetry import entropy_coding, streams
from pycsx.telemetry.frame_model import get_frame_model
from tests.helpers import ROOT
from tests.telemetry.samples import (
    FRAME_LENGTH,
    METADATA,
    encode_by_frame,
    encode_to_bytes,
    make_recording,
    train_model,
)


@pytest.mark.parametrize("kind", ["Codec", "DeepCodec"])
@given(
    split_indices=st.lists(st.integers(0, 1500), max_size=12),
    chunk_size=st.sampled_from([1, 7, 500]),
    max_error=st.sampled_from([None, 3]),
)
def test_chunks_of_any_size_give_the_batch_result(kind, split_indices, chunk_size, max_error):
    x, model = make_recording(1500, (2,)), train_model(kind)
    x[0, 200:450] = np.nan
    whole, report = encode_to_bytes(x, model, max_error=max_error)
    encoder = telemetry.StreamEncoder(model, 2, max_error=max_error, **METADATA)
    chunks = np.split(x, sorted(split_indices), axis=1)
    data = encoder.header + b"".join(map(encoder.push, chunks)) + encoder.finish()
    decoder = telemetry.StreamDecoder(model)
    runs = [
        run
        for i in range(0, len(data), chunk_size)
        for run in decoder.push(data[i : i + chunk_size])
    ]
    decoder.finish()
    np.testing.assert_allclose(np.hstack(runs), telemetry.decode(whole, model).values, atol=1e-5)
    assert encoder.report.mean_error == pytest.approx(report.mean_error, 1e-4)
    assert (decoder.header.rate, decoder.header.units) == (360, ("mV", "mV"))


def test_frame_is_emitted_with_its_last_sample():
    encoder, decoder = (
        telemetry.StreamEncoder(train_model(), **METADATA),
        telemetry.StreamDecoder(train_model()),
    )
    assert decoder.push(encoder.header) == []
    counts = [
        sum(map(len, decoder.push(encoder.push(x))))
        for x in make_recording(2 * FRAME_LENGTH)[:, None]
    ]
    assert counts == 2 * ([0] * (FRAME_LENGTH - 1) + [FRAME_LENGTH])
    with pytest.raises(ValueError, match="truncated"):
        decoder.finish()


def test_rejected_chunk_leaves_the_encoder_unchanged():
    x, encoder = make_recording(1000), telemetry.StreamEncoder(train_model(), **METADATA)
    data = encoder.header + encoder.push(x[:200])
    for invalid in (x[None], x + 0j):
        with pytest.raises((ValueError, TypeError), match="must"):
            encoder.push(invalid)
    data += encoder.push(x[200:]) + encoder.finish()
    expected, report = encode_to_bytes(x)
    decoded = [telemetry.decode(each, train_model()).values for each in (data, expected)]
    np.testing.assert_allclose(*decoded, atol=1e-5)
    assert encoder.report.frames == report.frames
    with pytest.raises(ValueError, match="has finished"):
        encoder.push(x)


def test_lost_packet_is_a_gap():
    header, packets, expected = encode_by_frame(make_recording(1000, (2,)))
    expected[:, 2 * FRAME_LENGTH : 4 * FRAME_LENGTH] = np.nan
    data, decoder = (
        header + b"".join(packets[:2] + packets[4:]),
        telemetry.StreamDecoder(train_model()),
    )
    np.testing.assert_allclose(np.hstack(decoder.push(data)), expected, atol=1e-5)
    assert decoder.lost == 2 * FRAME_LENGTH
    with pytest.warns(UserWarning, match="256 samples were lost"):
        np.testing.assert_allclose(
            telemetry.decode(data, train_model()).values, expected, atol=1e-5
        )
    with pytest.raises(ValueError, match="expected frame 2, got 1"):
        telemetry.decode(header + b"".join(packets[:2] + packets[1:]), train_model())


def test_frames_before_a_damaged_block_are_returned():
    header, packets, expected = encode_by_frame(make_recording(1000))
    runs = telemetry.StreamDecoder(train_model()).runs(
        header + packets[0] + packets[1][:-1] + b"??"
    )
    np.testing.assert_allclose(next(runs), expected[:FRAME_LENGTH], atol=1e-5)
    with pytest.raises(ValueError, match="checksum of a block"):
        next(runs)


@given(seed=st.integers(0, 1000))
def test_receiver_decodes_different_streams_over_a_lossy_link(seed):
    random, receiver = np.random.default_rng(seed), telemetry.Receiver(train_model())
    sources = {
        "a": encode_by_frame(make_recording(1200)),
        7: encode_by_frame(make_recording(1100, (3,)), max_error=2),
        ("ward", 2): encode_by_frame(1e3 * make_recording(1050, seed=5), units="uV", noise=1),
    }
    actual, dropped = {stream: [] for stream in sources}, np.zeros(2, int)
    for stream, (header, _, _) in sources.items():
        receiver.open(stream, header)
    for first in range(0, 12, 3):
        for stream, (_, packets, expected) in sources.items():
            for number in random.permutation(range(first, min(first + 3, len(packets)))):
                packet, event = packets[number], random.integers(5) * (number < len(packets) - 1)
                if event in (1, 2):
                    expected[..., number * FRAME_LENGTH : (number + 1) * FRAME_LENGTH] = np.nan
                damaged = packet[:-9] if number % 2 else packet[:20] + b"?!" + packet[22:]
                for sent in ([packet], [], [damaged], [packet] * 2, [packet])[event]:
                    receiver.push(stream, sent)
                dropped += event == 2, event == 3
        for stream, piece in receiver.decode().items():
            assert piece.start == sum(existing.samples.shape[-1] for existing in actual[stream])
            actual[stream].append(piece)
    for stream, pieces in actual.items():
        samples = np.hstack([piece.samples for piece in pieces])
        np.testing.assert_allclose(
            samples, sources[stream][2], atol=1e-5 * np.nanmax(np.abs(samples))
        )
        assert [piece.last for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert [receiver.damaged, receiver.late] == dropped.tolist()


def test_receiver_skips_a_long_gap_and_drops_late_packets():
    (header, packets, expected), receiver = (
        encode_by_frame(make_recording(1280)),
        telemetry.Receiver(train_model(), 2),
    )
    receiver.open(0, header)
    receiver.push(0, packets[0] + packets[8])
    assert receiver.decode()[0].samples.shape == (FRAME_LENGTH,)
    start, samples, _ = receiver.decode()[0]
    np.testing.assert_allclose(samples, expected[start : start + FRAME_LENGTH], atol=1e-5)
    receiver.push(0, packets[4])
    assert (start, receiver.decode(), receiver.late) == (8 * FRAME_LENGTH, {}, 1)


def test_receiver_rejects_packets_of_another_stream():
    receiver, x = telemetry.Receiver(train_model()), make_recording(200)
    receiver.open(0, header := encode_by_frame(x)[0])
    receiver.push(0, encode_by_frame(x, units="uV")[1][0])
    assert (receiver.decode(), receiver.damaged) == ({}, 1)
    with pytest.raises(ValueError, match="open already"):
        receiver.open(0, header)
    with pytest.raises(ValueError, match="another model"):
        receiver.open(1, telemetry.StreamEncoder(train_model("DeepCodec"), **METADATA).header)
    receiver.close(0)
    with pytest.raises(ValueError, match="id of an open stream, got 0"):
        receiver.push(0, b"")


def test_packets_of_a_restarted_sensor_are_not_spliced_in():
    x, receiver = make_recording(1000), telemetry.Receiver(train_model())
    (header, packets, expected), (new_header, new_packets, _) = map(encode_by_frame, (x, x))
    receiver.open(0, header)
    for packet in packets[:2] + new_packets:
        receiver.push(0, packet)
    np.testing.assert_allclose(receiver.decode()[0].samples, expected[:256], atol=1e-5)
    assert receiver.damaged == len(new_packets)
    assert receiver.open(1, new_header).id != receiver.open(2, header).id

    first_half = header + b"".join(packets[:4])
    with pytest.raises(ValueError, match="belongs to another stream"):
        telemetry.decode(first_half + b"".join(new_packets[4:]), train_model())
    restarted = first_half + new_header + b"".join(new_packets)
    with pytest.raises(ValueError, match="the header of another before its end"):
        telemetry.decode(restarted, train_model())
    with pytest.warns(telemetry.GapWarning, match="header of another.* 512 samples are whole"):
        assert telemetry.decode(restarted, train_model(), partial=True).shape == (512,)


def test_receiver_mixes_format_versions_and_precisions():
    directory = ROOT / "tests" / "fixtures" / "version1"
    model, x = pycsx.load(directory / "codec.safetensors"), make_recording(640)
    streams = [(directory / name).read_bytes() for name in ("codec.csx", "codec-limited.csx")]
    streams += [encode_to_bytes(x, model, max_error=limit)[0] for limit in (None, 0.01, 20)]
    receiver = telemetry.Receiver(pycsx.prepare(model))
    for index, data in enumerate(streams):
        size = 14 + int.from_bytes(data[6:10], "little")
        assert receiver.open(index, data[:size]).version == (1 if index < 2 else 2)
        receiver.push(index, data[size:])
    pieces = receiver.decode()
    for index, data in enumerate(streams):
        expected = telemetry.decode(data, model).values
        np.testing.assert_allclose(pieces[index].samples, expected, atol=1e-5)


@pytest.mark.parametrize("max_error", [None, 8])
def test_frames_pushed_singly_are_quantized_as_in_a_large_block(max_error):
    x, model = make_recording(300 * FRAME_LENGTH), train_model("Codec")
    encoder = telemetry.StreamEncoder(pycsx.prepare(model), max_error=max_error, **METADATA)
    data = b"".join([encoder.header, *map(encoder.push, np.split(x, 300)), encoder.finish()])
    whole = encode_to_bytes(x, model, max_error=max_error)[0]
    decoded = [telemetry.decode(each, model).values for each in (data, whole)]
    np.testing.assert_allclose(*decoded, atol=1e-5)


@pytest.mark.parametrize("value", [np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("chunk_count", [1, 50])
def test_invalid_sample_becomes_a_gap(value, chunk_count):
    x, encoder = (
        make_recording(1000),
        telemetry.StreamEncoder(train_model(), max_error=2, **METADATA),
    )
    corrupted = x.copy()
    corrupted[[300, 990]], x[[300, 990]] = value, np.nan
    with pytest.warns(telemetry.GapWarning) as caught:
        packets = list(map(encoder.push, np.split(corrupted, chunk_count)))
    data = b"".join([encoder.header, *packets, encoder.finish()])
    np.testing.assert_allclose(telemetry.decode(data, train_model()).values, x, atol=0.04)
    assert (len(caught), encoder.report.invalid_samples) == (1, 2)


@pytest.mark.parametrize("interrupted_call", [0, 1, 2])
def test_interrupted_call_leaves_the_encoder_unchanged(monkeypatch, interrupted_call):
    x, encoder = make_recording(1000), telemetry.StreamEncoder(train_model(), **METADATA)
    encoder.block, call_indices = 4 * FRAME_LENGTH, itertools.count()
    data = encoder.header + encoder.push(x[:100])

    def pack_or_interrupt(*arguments):
        if next(call_indices) == interrupted_call:
            raise KeyboardInterrupt
        return entropy_coding.pack_symbols(*arguments)

    monkeypatch.setattr(streams, "pack_symbols", pack_or_interrupt)
    for call in (lambda: encoder.push(x[100:]), encoder.finish):
        try:
            data += call()
        except KeyboardInterrupt:
            data += call()
    expected, report = encode_to_bytes(x)
    decoded = [telemetry.decode(item, train_model()).values for item in (data, expected)]
    np.testing.assert_allclose(*decoded, atol=1e-5)
    assert (encoder.report.frames, encoder.report.bytes) == (report.frames, len(data))


def test_an_edited_model_is_prepared_again():
    model, x = copy.deepcopy(train_model()), make_recording(500)
    encoder = telemetry.StreamEncoder(model, **METADATA)
    data = encoder.header + encoder.push(x) + encoder.finish()
    assert get_frame_model(model) is get_frame_model(model)
    max(model.state_dict().values(), key=lambda tensor: tensor.numel()).numpy()[0] += 1
    with pytest.raises(ValueError, match="encoded with another model"):
        telemetry.decode(data, model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None

"""Recordings and live streams of ECG, against plain coders that meet the same error limit.

The peers' output is larger, and `test_recording` prints the sizes.
"""

import functools

import numpy as np
import pytest

from bench import ecg_data
from bench.ecg_data import FRAME, METADATA, split_frames
from bench.ecg_peers import CODERS
from bench.imaging_data import get_data_directory
from pycsx import models, telemetry
from pycsx.telemetry.parser import Parser

MAX_ERROR, FRAME_COUNT, MAX_PASS_COUNT = 5, 200, 300
LENGTHS = pytest.mark.parametrize("frame_count", [42, 2532], ids=["a minute", "an hour"])
MODELS = pytest.mark.parametrize("kind", ["Codec", "DeepCodec"])


@functools.cache
def load_case(kind):
    """One epoch is enough, since the model's time does not depend on its weights."""
    training, _, test = ecg_data.load_records(get_data_directory() / "mitbih.npz")
    model = models.Codec(FRAME, FRAME // 8) if kind == "Codec" else models.DeepCodec()
    telemetry.train(training[:, :8000], model, epochs=1, **METADATA)
    return model, split_frames(test)


def check_peers(x):
    """Return each peer's packet."""
    packets = {name: encode(x, MAX_ERROR) for name, (encode, _) in CODERS.items()}
    for name, packet in packets.items():
        errors = split_frames(CODERS[name][1](packet) - x)
        assert (np.square(errors).mean(1) ** 0.5 <= MAX_ERROR / 100 * split_frames(x).std(1)).all()
    return packets


@LENGTHS
@pytest.mark.parametrize("job", ["encode", "decode"])
def test_recording(compare_with_peers, tmp_path, job, frame_count):
    (model, frames), path = load_case("Codec"), tmp_path / "x.csx"
    x = frames[:frame_count].ravel()
    packets = check_peers(x)

    def encode():
        return telemetry.encode(x, model, path, max_error=MAX_ERROR, **METADATA)

    def run_peer(name):
        if job == "encode":
            return path.with_name("peer").write_bytes(CODERS[name][0](x, MAX_ERROR))
        return CODERS[name][1](packets[name])

    print("bytes:", encode().bytes, {name: len(packet) for name, packet in packets.items()})
    run_pycsx = encode if job == "encode" else lambda: telemetry.decode(path, model).values
    compare_with_peers(run_pycsx, {name: functools.partial(run_peer, name) for name in CODERS})


def load_stream(kind):
    model, frames = load_case(kind)
    encoder = telemetry.StreamEncoder(model, max_error=MAX_ERROR, **METADATA)
    return model, encoder, list(frames[:: len(frames) // FRAME_COUNT][:FRAME_COUNT])


@MODELS
def test_stream_encoder(compare_with_peers, kind):
    _, encoder, frames = load_stream(kind)
    peers = {
        name: lambda encode=encode: [encode(frame, MAX_ERROR) for frame in frames]
        for name, (encode, _) in CODERS.items()
    }
    compare_with_peers(lambda: list(map(encoder.push, frames)), peers, FRAME_COUNT)


@MODELS
def test_stream_decoder(compare_with_peers, kind):
    model, encoder, frames = load_stream(kind)
    decoder, packets = telemetry.StreamDecoder(model), list(map(check_peers, frames))
    decoder.push(encoder.header)
    # A decoder takes each frame index once, so one encoded pass is repeated under new indices.
    blocks = list(Parser().feed(encoder.header + b"".join(map(encoder.push, frames))))
    passes = iter(
        [
            [block._replace(first_frame=start + block.first_frame).pack() for block in blocks]
            for start in range(0, MAX_PASS_COUNT * FRAME_COUNT, FRAME_COUNT)
        ]
    )
    peers = {
        name: lambda name=name, decode=decode: [decode(each[name]) for each in packets]
        for name, (_, decode) in CODERS.items()
    }
    compare_with_peers(lambda: list(map(decoder.push, next(passes))), peers, FRAME_COUNT)

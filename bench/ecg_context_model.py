"""Trains the context model of the recording format.

python -m bench.ecg_context_model mitbih.npz --model ecg.safetensors --output context.safetensors

The file in pycsx/telemetry is part of format version 2, so replacing it needs a new version. The
data is the MIT-BIH training records, at several rates and errors, and synthetic signals.
"""

import numpy as np
import safetensors.numpy
import scipy.signal
import torch

from bench import ecg_data
from pycsx import models, telemetry
from pycsx.telemetry import entropy_coding
from pycsx.telemetry.frame_model import get_frame_model
from pycsx.telemetry.frames import FrameEncoder

NETWORK_COUNT, HIDDEN_COUNT, NEIGHBOR_COUNT, FEATURE_COUNT, TABLE_COUNT = 36, 32, 20, 7, 196
BLOCK_INPUTS = slice(NEIGHBOR_COUNT - 5, NEIGHBOR_COUNT)
MAX_EXAMPLES, BATCH_SIZE, STEP_COUNT = 150_000, 256, 4500
WEIGHT_UNIT, MAX_WEIGHT = 128, 3.9  # the limit keeps the kernel's sums below 2^24


def make_synthetic_signal(random, length):
    """Return a sum of resonances, pulses and steps with a varying envelope, plus white noise."""
    x = np.zeros(length)
    for _ in range(random.integers(1, 5)):
        source = random.standard_normal(length)
        source *= random.random(length) < random.choice([1, 1, 0.02, 0.003])
        frequency = np.pi * random.random() ** 3
        radius = 1 - 0.5 * 10 ** random.uniform(-5, 0)
        denominator = [1, -2 * radius * np.cos(frequency), radius**2]
        part = scipy.signal.lfilter(
            [1], denominator if random.random() < 0.8 else [1, -0.999], source
        )
        knots = random.normal(0, random.random() ** 2, length // 300)
        envelope = np.exp(np.interp(np.arange(length) / 300, np.arange(len(knots)), knots))
        x += part / part.std() * envelope * 10 ** random.uniform(-1, 0)
    return x / x.std() + random.normal(0, 10 ** random.uniform(-3.5, 0.5), length)


def quantize(x, frame_model, model, random, is_bounded, fine_probability=0.04):
    """Return the symbols and the format of `x` `[leads, time]` under random options."""
    max_error = float(np.exp(random.normal(np.log(4.5), 0.8)).clip(0.01, 40))
    noise = float(np.exp(random.normal(np.log(4), 0.6)))
    if random.random() < fine_probability:
        factor = 10 ** -random.uniform(0.5, 2.3)
        max_error, noise = max(max_error * factor, 0.01), max(noise * factor, 0.005)
    options = {"max_error": max_error} if is_bounded else {"noise": noise}
    metadata = {name: model.metadata.get(name) for name in ("rate", "units")}
    header = telemetry.StreamEncoder(model, len(x), **metadata, **options)._header
    x = x[:, : x.shape[1] // header.frame * header.frame]
    return FrameEncoder(frame_model, header).encode(x, np.empty(0))[0], header.frame_format


def generate_blocks(codec, records, random):
    frame_model = get_frame_model(codec)
    for index in range(192):
        is_bounded = index // len(records) % 3 == 0
        length = 80_000 if is_bounded else 128_000
        start, sign = (
            random.integers(records.shape[1] - length),
            random.choice([1, -1], p=[0.8, 0.2]),
        )
        x = sign * records[index % len(records), None, start : start + length]
        yield quantize(x, frame_model, codec, random, is_bounded)
    for index in range(150):
        frame = int(random.choice([128, 256, 512]))
        if index % 4:
            x = make_synthetic_signal(random, 60_000)[None]
        else:
            x = records[random.integers(len(records)), None, :60_000]
            x = scipy.signal.resample_poly(x, random.choice([125, 250, 500]), 360, axis=1)
        pca = models.PCA(frame, frame // int(random.choice([4, 8, 8, 16])))
        telemetry.train(x[:, :20_000], pca)
        frame_model = get_frame_model(pca)
        yield quantize(x, frame_model, pca, random, False, 0.25)
        yield quantize(x[:, : x.shape[1] // 2], frame_model, pca, random, True, 0.35)


def collect_examples(blocks, random):
    """Return `[networks, MAX_EXAMPLES, inputs + 1]`, sampled from each network's examples."""
    parts = [[] for _ in range(NETWORK_COUNT)]
    for symbols, frame_format in blocks:
        examples = np.empty((symbols[1].size, NEIGHBOR_COUNT + FEATURE_COUNT + 2), np.float32)
        examples = examples[: entropy_coding.tokenize_symbols(symbols, frame_format, examples)[3]]
        for index, part in enumerate(parts):
            rows = np.flatnonzero(examples[:, 0] == index)
            part.append(examples[random.permutation(rows)[: 4 * len(symbols[0])], 1:])
    pools = [np.concatenate(part) for part in parts]
    pools = [pool if len(pool) else pools[index - 1] for index, pool in enumerate(pools)]
    shape = MAX_EXAMPLES, pools[0].shape[1]
    examples = np.stack([np.resize(random.permutation(pool), shape) for pool in pools])
    examples[:, ::5, BLOCK_INPUTS] = 0  # as in a packet of one frame, which has no earlier rows
    return examples


def compute_bits(weights, examples):
    """Return the mean code length under a logistic mixture, as the kernel parameterizes it."""
    inputs, value = examples[..., :-1] / 16, examples[..., -1]
    neighbors, features = inputs.split([NEIGHBOR_COUNT, FEATURE_COUNT], -1)
    by_sign = torch.stack([neighbors.clamp(min=0), neighbors.clamp(max=0)], -1).flatten(-2)
    hidden = (torch.cat([by_sign, features], -1) @ weights[:, :-3]).clamp(0, 16)
    log_scale, ratio = (hidden @ weights[:, -3:-1].mT + weights[:, -1:, :2]).unbind(-1)
    scale = log_scale.clamp(-11, 21).exp2()
    distance, inverse_width = (value - ratio * (scale + 0.5)).abs(), 2 * torch.log1p(0.7 / scale)
    probability = 1e-6
    for weight, factor in ((0.75, 1.35), (0.25, 0.55)):  # a mixture, for heavier tails
        upper, lower = ((edge - distance) * (factor * inverse_width) for edge in (0.5, -0.5))
        probability = probability + weight * (upper.sigmoid() - lower.sigmoid())
    return -probability.log2().mean()


def train_networks(examples):
    shape = NETWORK_COUNT, 2 * NEIGHBOR_COUNT + FEATURE_COUNT + 3, HIDDEN_COUNT
    weights = (0.08 * torch.randn(shape)).requires_grad_()
    optimizer = torch.optim.Adam([weights], betas=(0.9, 0.99))
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = 0.012 * min(step / 100, 1 - step / STEP_COUNT)
        start = int(torch.randint(MAX_EXAMPLES - BATCH_SIZE, ()))
        optimizer.zero_grad()
        compute_bits(weights, examples[:, start : start + BATCH_SIZE]).backward()
        optimizer.step()
        weights.data.clamp_(-MAX_WEIGHT, MAX_WEIGHT)
    return (WEIGHT_UNIT * weights.detach()).round().numpy().astype(np.int16)


def fit_tables(blocks):
    """Return each table's token frequencies: a histogram, with a prior for rare tables."""
    counts = np.zeros(TABLE_COUNT * entropy_coding.TOKEN_COUNT)
    for block in blocks:
        tokens, tables, _, _ = entropy_coding.tokenize_symbols(*block)
        counts += np.bincount(tables * entropy_coding.TOKEN_COUNT + tokens, minlength=len(counts))
    classes = np.r_[np.arange(TABLE_COUNT - 4) // 4, 44:48]
    scales = 2 ** (classes[:, None] / 4 - 11)
    prior = (scales / (1 + scales)) ** ((np.arange(entropy_coding.TOKEN_COUNT) + 1) // 2)
    counts = counts.reshape(prior.shape) + 200 * prior / prior.sum(axis=1, keepdims=True)
    # The minimum bounds the cost of a signal that the networks mispredict.
    tables = entropy_coding.FREQUENCY_SUM * counts / counts.sum(axis=1, keepdims=True)
    tables = np.maximum(tables, 256).astype(np.int32)
    tables[:, 0] += entropy_coding.FREQUENCY_SUM - tables.sum(axis=1)
    return tables


def main():
    parser = ecg_data.create_parser(__doc__)
    parser.add_argument("--output", required=True, help="the file to write")
    arguments = parser.parse_args()
    records, labels, _ = ecg_data.load_records(arguments.data)
    codec = ecg_data.load_or_train_codec(arguments.model, records, labels)
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    blocks = list(generate_blocks(codec, records, random))
    weights = train_networks(torch.from_numpy(collect_examples(blocks, random)))
    entropy_coding.load_context_model()[0][:] = weights
    safetensors.numpy.save_file(
        {"weights": weights, "tables": fit_tables(blocks)}, arguments.output
    )


if __name__ == "__main__":
    main()

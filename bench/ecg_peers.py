"""Two plain coders that keep each frame's PRD within a limit, in NumPy, PyWavelets and deflate.

Samples are float32 and a whole number of frames. A packet has each frame's mean and step, and then
the symbols as two byte planes.
"""

import zlib

import numpy as np
import pywt

FRAME, WAVELET, LEVEL_COUNT = 512, "sym4", 5
BAND_ENDS = [FRAME >> level for level in range(LEVEL_COUNT, 0, -1)]


def quantize(values, max_error, initial_ratio):
    """Return a step for each row of `values`, reduced until it meets the limit, and the symbols."""
    limits = np.maximum(np.einsum("ij,ij->i", values, values), 1e-12) * (max_error / 100) ** 2
    steps, symbols = initial_ratio * np.sqrt(limits / FRAME), np.empty(values.shape, np.int16)
    rows = np.arange(len(values))
    while len(rows):
        scaled = values[rows] / steps[rows, None]
        symbols[rows] = rounded = np.rint(scaled)
        scaled -= rounded
        ratios = limits[rows] / (np.einsum("ij,ij->i", scaled, scaled) * steps[rows] ** 2 + 1e-30)
        rows, ratios = rows[ratios < 1.001], ratios[ratios < 1.001]
        steps[rows] *= 0.98 * ratios**0.7
    return steps, symbols


def pack(means, steps, symbols):
    folded = ((symbols << 1) ^ (symbols >> 15)).view(np.uint8).reshape(-1, 2).T
    coder = zlib.compressobj(1, wbits=-12, memLevel=5, strategy=zlib.Z_RLE)
    return coder.compress(means.tobytes() + steps.tobytes() + folded.tobytes()) + coder.flush()


def unpack(packet):
    data = zlib.decompress(packet, -12)
    count = len(data) // (8 + 2 * FRAME)
    means, steps = np.frombuffer(data, np.float32, 2 * count).reshape(2, count, 1)
    low, high = np.frombuffer(data, np.uint8, offset=8 * count).reshape(2, count, FRAME)
    folded = low | high.astype(np.int16) << 8
    return means, steps, (folded >> 1) ^ -(folded & 1)


def encode_wavelets(x, max_error):
    frames = x.reshape(-1, FRAME)
    means = frames.mean(axis=1, keepdims=True)
    bands = pywt.wavedec(frames - means, WAVELET, "periodization", LEVEL_COUNT)
    return pack(means, *quantize(np.concatenate(bands, axis=1), max_error, 8))


def decode_wavelets(packet):
    means, steps, symbols = unpack(packet)
    bands = np.split(symbols * steps, BAND_ENDS, axis=1)
    return (pywt.waverec(bands, WAVELET, "periodization") + means).ravel()


def encode_differences(x, max_error):
    frames = x.reshape(-1, FRAME)
    means = frames.mean(axis=1, keepdims=True)
    steps, symbols = quantize(frames - means, max_error, 3.2)
    symbols[:, 1:] -= symbols[:, :-1]
    return pack(means, steps, symbols)


def decode_differences(packet):
    means, steps, symbols = unpack(packet)
    return (symbols.cumsum(axis=1, dtype=np.int16) * steps + means).ravel()


CODERS = {
    "wavelets and deflate": (encode_wavelets, decode_wavelets),
    "differences and deflate": (encode_differences, decode_differences),
}

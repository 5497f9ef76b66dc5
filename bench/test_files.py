"""`io.read` and `io.write` against each format's own library, in a running process.

`io.write` synchronizes a file before it renames it, so the peers synchronize theirs too.
"""

import os
import timeit
from pathlib import Path

import h5py
import numpy as np
import pandas
import polars
import pytest
import scipy.io
import soundfile
import tifffile
from PIL import Image

from bench.problems import SEED
from pycsx import io

SIZES = pytest.mark.parametrize("row_count", [100, 8000], ids="{} x 256".format)
RATE = 8000


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["x"][()]


def write_hdf5(path, x):
    with h5py.File(path, "w") as file:
        file["x"] = x


def write_with_polars(path, x):
    polars.DataFrame(x.astype(float), orient="row").write_csv(path, include_header=False)


READERS = {
    "npy": {"numpy": np.load},
    "npz": {"numpy": lambda path: np.load(path)["x"]},
    "mat": {"scipy": lambda path: scipy.io.loadmat(path)["x"]},
    "h5": {"h5py": read_hdf5},
    "csv": {
        "polars": lambda path: polars.read_csv(path, has_header=False).to_numpy(),
        "pandas": lambda path: pandas.read_csv(path, header=None).to_numpy(),
        "numpy": lambda path: np.loadtxt(path, delimiter=","),
    },
    "wav": {
        "soundfile": lambda path: soundfile.read(path, dtype="float32")[0],
        "scipy": lambda path: scipy.io.wavfile.read(path)[1],
    },
    "png": {"pillow": lambda path: np.asarray(Image.open(path))},
    "tif": {"tifffile": tifffile.imread},
}
WRITERS = {
    "npy": {"numpy": np.save},
    "npz": {"numpy": lambda path, x: np.savez(path, x=x)},
    "mat": {"scipy": lambda path, x: scipy.io.savemat(path, {"x": x})},
    "h5": {"h5py": write_hdf5},
    "csv": {"polars": write_with_polars},
    "wav": {"scipy": lambda path, x: scipy.io.wavfile.write(path, RATE, x)},
    "png": {"pillow": lambda path, x: Image.fromarray(x).save(path)},
    "tif": {"tifffile": tifffile.imwrite},
}


@pytest.fixture
def values(tmp_path, monkeypatch, suffix, row_count):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(SEED).standard_normal((row_count, 256), np.float32)
    if suffix == "png":
        return (128 + 2 * x.cumsum(axis=1)).clip(0, 255).astype(np.uint8)
    return x.ravel() if suffix == "wav" else x


def time_bytes(transfer, suffix):
    """A format that needs no conversion is limited by the copy to or from the page cache."""
    if suffix not in ("csv", "png"):
        return "copy", min(timeit.repeat(transfer, number=1, repeat=10))


@SIZES
@pytest.mark.parametrize("suffix", READERS)
def test_read(compare_with_peers, values, suffix):
    next(iter(WRITERS[suffix].values()))(path := f"x.{suffix}", values)
    peers = {name: lambda read=read: read(path) for name, read in READERS[suffix].items()}
    np.testing.assert_array_equal(io.read(path).values, values)
    for read in peers.values():
        np.testing.assert_allclose(read(), values, 1e-7)
    limit = time_bytes(lambda: np.fromfile(path, np.uint8), suffix)
    compare_with_peers(lambda: io.read(path).values, peers, limit=limit)


@SIZES
@pytest.mark.parametrize("suffix", WRITERS)
def test_write(compare_with_peers, values, suffix):
    ((name, write),) = WRITERS[suffix].items()

    def write_durably(write_file, path):
        write_file(path, values)
        with Path(path).open("rb") as file:
            os.fsync(file.fileno())

    limit = time_bytes(lambda: write_durably(lambda path, x: x.tofile(path), "bytes"), suffix)
    peers = {name: lambda: write_durably(write, f"peer.{suffix}")}
    rate = RATE if suffix == "wav" else None
    compare_with_peers(lambda: io.write(f"x.{suffix}", values, rate=rate), peers, limit=limit)
    np.testing.assert_allclose(next(iter(READERS[suffix].values()))(f"x.{suffix}"), values, 1e-7)

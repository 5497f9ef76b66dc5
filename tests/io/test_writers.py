from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.io.wavfile
import tifffile
import wfdb
from numpy.testing import assert_array_equal
from PIL import Image

from pycsx import io
from tests.io.samples import write_matlab_73, write_wfdb_record

X = np.random.default_rng(0).standard_normal((2, 7))
LOADERS = {
    "npy": np.load,
    "npz": lambda name: np.load(name)["x"],
    "mat": lambda name: scipy.io.loadmat(name)["x"],
    "h5": lambda name: h5py.File(name)["x"][()],
    "csv": lambda name: np.loadtxt(name, complex, delimiter=","),
    "tsv": lambda name: np.loadtxt(name, complex, delimiter="\t"),
    "tif": tifffile.imread,
}


@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize(
    "values", [X, X + 1j * X[::-1], (X * 100).astype("i2"), (X * 100).round().astype("f4") / 8]
)
@pytest.mark.parametrize("columns", [False, True])
def test_reference_library_reads_the_output(suffix, values, columns):
    io.write(f"single.{suffix}", values, columns=columns)
    with io.writing(f"rows.{suffix}", X.shape, values.dtype, columns=columns) as append:
        append(values[0]), append(values[1])
    with io.writing(
        f"time.{suffix}", (7, 2), values.dtype, time_first=True, columns=columns
    ) as append:
        append(values.T[:3]), append(values.T[3:])
    names = list(Path().iterdir())
    assert len(names) == 3
    for name in names:
        for actual in (LOADERS[suffix](name), io.read(name).values):
            assert_array_equal(actual, values.T if columns else values)


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5", "csv"])
def test_metadata_round_trips(suffix):
    io.write(f"a.{suffix}", X, rate=360.0, units=["mV", "\xb5V"], channels=["MLII", "V5"])
    data = io.read(f"a.{suffix}")
    assert (data.rate, data.units, data.channels) == (360, ("mV", "\xb5V"), ("MLII", "V5"))
    assert_array_equal(data.recording().values, X)


def test_a_channel_name_is_not_a_formula():
    io.write("a.csv", X, channels=["=1+1", "b"])
    assert Path("a.csv").read_text().startswith("'=1+1,b\n")
    assert io.read("a.csv").channels == ("=1+1", "b")


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i2", "i4"])
def test_wav_clips_nothing(dtype):
    io.write("a.wav", values := np.abs(X * 50).astype(dtype), rate=8000)
    rate, actual = scipy.io.wavfile.read("a.wav")
    assert rate == 8000
    assert_array_equal(actual, values.T, strict=True)


@pytest.mark.parametrize("white", [1, 255, 1e-4, 3000])
def test_png_gray_levels(white):
    ramp = np.arange(256.0).reshape(16, 16)
    assert f"0 is black, {white:g} is white" == io.write("a.png", ramp / 255 * white)
    assert_array_equal(Image.open("a.png"), ramp)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("a.wav", X, "rate must be an integer"),
        ("a.csv", np.zeros((2, 2, 2)), "two axes"),
        ("a.png", np.zeros((2, 8, 8)), "expected one image"),
        ("a.xlsx", X, "ends in one of"),
        ("a.mat:1y", X, "variable name"),
        ("a.npz:y", X, "valid .npz file"),
        ("a.hea", X, "rate must be given"),
    ],
)
def test_a_rejected_write_changes_nothing(name, values, cause):
    scipy.io.savemat(path := Path(name.split(":")[0]), {"x": X}, appendmat=False)
    before = path.read_bytes()
    with pytest.raises(io.FileError, match=cause):
        io.write(name, values)
    assert (list(Path().iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("name", ["a.npy", "a.h5"])
def test_an_unfinished_file_is_not_left(name):
    with (
        pytest.raises(io.FileError, match="14 values, got 7"),
        io.writing(name, X.shape, float) as append,
    ):
        append(X[0])
    assert not list(Path().iterdir())


def test_no_input_is_replaced():
    write_wfdb_record(np.ones((4, 1), int))
    Path("rec.dat").rename("rec.mat")
    Path("rec.hea").write_text(Path("rec.hea").read_text().replace("rec.dat", "rec.mat"))
    for output, source in (("rec.mat", "rec"), ("d.mat:x", "d.mat:y")):
        with pytest.raises(ValueError, match="also an input"):
            io.check_output(output, source)


@pytest.mark.parametrize("kind", ["4", "5", "7.3", "npz", "h5"])
def test_writing_one_variable_keeps_the_others(kind):
    arrays = {"x": X, "other": X.T, "fs": 360.0}
    path = {"npz": "a.npz", "h5": "a.h5"}.get(kind, "a.mat")
    if kind == "7.3":
        write_matlab_73(path, **arrays)
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif kind == "npz":
        np.savez_compressed(path, **arrays)
    else:
        scipy.io.savemat(path, arrays, format=kind)
    io.write(f"{path}:x", 2 * X)
    with io.writing(f"{path}:y", X.shape, complex, rate=250, units=["uV"]) as append:
        append(X * 1j)
    for name, values, rate in (("x", 2 * X, 360), ("other", X.T, 360), ("y", X * 1j, 250)):
        assert_array_equal((data := io.read(f"{path}:{name}")).values, values)
        assert (data.rate, data.units) == (rate, ("uV",) if name == "y" else None)
    assert list(Path().iterdir()) == [Path(path)]


def test_a_matlab_update_copies_cells_and_structs():
    others = {"units": "mV", "cell": np.array(["a", 1.0], object), "s": {"a": 1}}
    scipy.io.savemat("a.mat", others | {"x": X}, do_compression=True)
    expected = scipy.io.loadmat("a.mat", simplify_cells=True)
    io.write("a.mat:x", np.zeros(9))
    actual = scipy.io.loadmat("a.mat", simplify_cells=True)
    assert all(repr(actual[name]) == repr(expected[name]) for name in others)
    assert_array_equal(actual["x"], np.zeros(9))


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5"])
def test_an_update_does_not_inherit_the_old_orientation(suffix):
    io.write(f"a.{suffix}", X, columns=True)
    io.write(f"a.{suffix}:x", X)
    assert_array_equal(io.read(f"a.{suffix}").recording().values, X)


@pytest.mark.filterwarnings("ignore:rdrecord is deprecated")
def test_wfdb_output():
    leads = X * [[1], [1e-5]]
    leads[0, 3] = np.nan
    metadata = {"rate": 360.5, "units": ["mV", "\xb5V"], "channels": ["lead I", "V5"]}
    with io.writing("a.hea", (7, 2), float, time_first=True, **metadata) as append:
        append(leads.T)
    assert "rounded" in append.note
    record = wfdb.rdrecord("a")
    assert (record.fs, record.units, record.sig_name) == tuple(metadata.values())
    for actual in (record.p_signal, io.read("a.hea").values):
        np.testing.assert_allclose(actual, leads.T, rtol=1e-6)
    io.write("b.hea", np.int16([-32768, 5, 32767]), rate=100)
    assert_array_equal(io.read("b.hea")[:, 0], [-32768, 5, 32767])


def test_exact_outputs_exclude_formats_that_round():
    io.check_output("a.mat:y", exact=True)
    for name in ("a.png", "a.hea"):
        io.check_output(name)
        with pytest.raises(io.FileError, match="rounds values"):
            io.check_output(name, exact=True)


@pytest.mark.parametrize("suffix", ["npy", "csv", "mat"])
def test_masked_values_become_nan(suffix):
    masked = np.ma.masked_equal([[1, -999], [3, 4]], -999)
    io.write(f"a.{suffix}", masked)
    io.write(f"b.{suffix}", list(masked))
    with io.writing(f"c.{suffix}", (2, 2), float) as append:
        append(masked)
    for stem in "abc":
        assert_array_equal(io.read(f"{stem}.{suffix}").values, [[1, np.nan], [3, 4]])

import struct
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.io.wavfile
import scipy.sparse
import tifffile
import wfdb
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal
from PIL import Image

from pycsx import io
from tests.io.samples import assert_rejected, write_matlab_73, write_wfdb_record

CUBE = np.arange(60.0).reshape(3, 4, 5)


@given(hnp.basic_indices(CUBE.shape), st.sampled_from(["c.npy", "f.npy", "c.h5", "c.mat"]))
def test_slices_agree_with_numpy(index, name):
    np.save("c.npy", CUBE.astype(">f8"))
    np.save("f.npy", np.asfortranarray(CUBE))
    write_matlab_73("c.mat", x=CUBE)
    with h5py.File("c.h5", "w") as file:
        file["a/b"] = CUBE
    assert_array_equal(io.read(name)[index], CUBE[index], strict=True)


@pytest.mark.parametrize("count", [1, 3, 4, 9, 100])
def test_batches_keep_the_order_and_the_limit(count):
    batches = list(io.Data.of(CUBE).batches(count))
    assert max(map(len, batches)) <= count
    assert_array_equal(np.concatenate(batches), CUBE.reshape(12, 5))


@pytest.mark.parametrize("save", ["4", "5", "compressed", "7.3"])
def test_matlab(save):
    z = CUBE[0] + 1j * CUBE[1]
    arrays = {"z": z, "other": CUBE[2], "Fs": 360.0}
    if save == "7.3":
        write_matlab_73("d.MAT", **arrays)
    else:
        options = {"do_compression": True} if save == "compressed" else {"format": save}
        scipy.io.savemat("d.MAT", arrays, appendmat=False, **options)
    assert_array_equal((data := io.read("d.MAT:z")).values, z, strict=True)
    assert data.rate == 360
    assert_rejected("d.MAT", r"z \(4, 5\).*adding :NAME")
    assert_rejected("d.MAT:y", "no variable y; it holds")


def test_doubles_stored_as_uint8_are_read_as_float64():
    scipy.io.savemat("d.mat", {"x": np.uint8([[200, 100]])})
    raw = bytearray(Path("d.mat").read_bytes())
    raw[144] = 6  # the class double
    Path("d.mat").write_bytes(raw)
    assert_array_equal(io.read("d.mat").values, np.float64([[200, 100]]), strict=True)


def test_sparse_matrices():
    A = scipy.sparse.random(5, 9, 0.3, "csc", random_state=0)
    scipy.io.savemat("A.mat", {"A": A})
    scipy.sparse.save_npz("A.npz", A)
    for data in map(io.read, ("A.mat", "A.npz")):
        assert_array_equal(data.values, A.toarray())
        assert data.sparse.nnz == A.nnz
    A.indices[0] = 1000
    scipy.sparse.save_npz("A.npz", A)
    assert_rejected("A.npz", "indices")
    A.indptr[-1] = 0  # SciPy's own check passes this, and then crashes
    scipy.sparse.save_npz("A.npz", A)
    assert_rejected("A.npz", "pointers")


@pytest.mark.parametrize(("dtype", "zero"), [("u1", 128), ("i2", 0), ("i4", 0)])
def test_wav_integers_are_scaled_to_unit_range(dtype, zero):
    limits = np.iinfo(dtype)
    stored = np.array([[limits.min, zero], [limits.max, zero + 1], [zero, zero]], dtype)
    scipy.io.wavfile.write("a.wav", 8000, stored)
    data = io.read("a.wav")
    assert_array_equal(data.values, (stored.astype(float) - zero) / 2 ** (limits.bits - 1))
    assert_array_equal(data.values * data.gain + data.offset, stored)
    assert (data.rate, data.recording().shape) == (8000, (2, 3))


@pytest.mark.parametrize(("sample_format", "peak"), [(16, 30_000), (212, 2047), (24, 8_000_001)])
@pytest.mark.parametrize("leads", [1, 3])
def test_wfdb(sample_format, peak, leads):
    stored = np.array([-peak, -1, 0, 259, peak])[:, None] * [1, -1, 1][:leads]
    write_wfdb_record(stored, sample_format)
    for spec in ("rec.hea", "rec.dat", "rec"):
        assert_array_equal((data := io.read(spec)).values, (stored - 7) / 100)
    assert_array_equal(data[1:4, -1], (stored[1:4, -1] - 7) / 100)
    assert (data.rate, data.units[0], data.channels[0], data.gain[0]) == (250, "mV", "V1", 100)
    assert_array_equal(io.read(f"rec.hea:V{leads}").values, data.values[:, -1:])


def test_wfdb_gaps_and_errors():
    write_wfdb_record(np.array([[107], [-32768], [207]]))
    assert_array_equal(io.read("rec").values, [[1], [np.nan], [2]])
    raw, header = Path("rec.dat").read_bytes(), Path("rec.hea").read_text()
    Path("rec.dat").write_bytes(b"\1" + raw[1:])
    assert_rejected("rec", "V1 fails its checksum")
    Path("rec.dat").write_bytes(raw[:-1])
    assert_rejected("rec", "holds 2 of 3 samples")
    Path("rec.hea").write_text(header.replace("250 3", f"250 {10**13}"))
    assert_rejected("rec", "header declares")
    Path("inner").mkdir()
    Path("inner/rec.hea").write_text(header.replace("rec.dat", "../rec.dat"))
    assert_rejected("inner/rec.hea", "")


def test_images():
    pixels = np.random.default_rng(0).integers(0, 65536, (5, 7, 3), np.uint16)
    for array in (pixels[..., 0], pixels.astype("u1"), pixels[..., 0].astype("u1")):
        for name in ("a.png", "a.tif"):
            Image.fromarray(array).save(name)
            assert_array_equal(io.read(name).values, array, strict=True)
    Image.fromarray(array).convert("P").save("palette.png")
    assert_array_equal(io.read("palette.png").values, array)
    for page in CUBE:
        tifffile.imwrite("pages.tif", page, append=True)
    assert_array_equal(io.read("pages.tif").values, CUBE)


def test_hdf5_does_not_read_other_files():
    with h5py.File("other.h5", "w") as file:
        file["x"] = CUBE
    layout = h5py.VirtualLayout(CUBE.shape, "f8")
    layout[:] = h5py.VirtualSource("other.h5", "x", CUBE.shape)
    with h5py.File("a.h5", "w") as file:
        file["link"] = h5py.ExternalLink("other.h5", "x")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", (8,), "u1", external=[("other.h5", 0, 8)])
    assert_rejected("a.h5:link", "another file; use other.h5:x")
    assert_rejected("a.h5:virtual", "in other files")
    assert_rejected("a.h5:raw", "in other files")


def test_oversized_headers_are_rejected():
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", header["shape"], "f8", chunks=(10, 10))
    scipy.io.savemat("a.mat", {"x": CUBE})
    raw = Path("a.mat").read_bytes()
    packed = zlib.compress(struct.pack("<II", 14, 4 * 10**9) + raw[136:])
    Path("a.mat").write_bytes(raw[:128] + struct.pack("<II", 15, len(packed)) + packed)
    tifffile.imwrite("a.tif", CUBE[0], metadata=None, compression="zlib")
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(10**9)
    for name in ("a.npy", "a.npz", "a.h5", "a.mat", "a.tif"):
        assert_rejected(name, "header declares")


def test_pickles_are_never_loaded():
    np.save("a.npy", np.array([print]))
    np.savez("a.npz", x=np.array([print]))
    assert_rejected("a.npy", "Python objects")
    assert_rejected("a.npz", "Python objects")


def test_orientation():
    table = io.Data.of(CUBE[0], either_way=True)
    assert_array_equal(table.signals(4).values, CUBE[0].T)
    assert_array_equal(table.signals(5).values, CUBE[0])
    assert_array_equal(io.Data.of(CUBE).signals(3).values, np.moveaxis(CUBE, 0, -1))
    square = io.Data.of(CUBE[0, :, :4], either_way=True)
    assert_array_equal(square.signals(4, columns=True).values, CUBE[0, :, :4].T)
    for orient in (table.signals, lambda: square.signals(4)):
        with pytest.raises(io.FileError, match="columns=True"):
            orient()
    assert io.Data.of(np.zeros((1000, 2))).recording().shape == (2, 1000)


def test_hdf5_links_within_the_file():
    with h5py.File("other.h5", "w") as file:
        file["group/x"] = CUBE
    with h5py.File("a.h5", "w") as file:
        file["detector/counts"] = CUBE
        file["plot/hard"], file["same"] = file["detector/counts"], file["detector"]
        file["outside"] = h5py.ExternalLink("other.h5", "group")
        links = {"plot/soft": "/detector/counts", "plot/relative": "soft", "alias": "detector"}
        for name, target in (links | {"loop": "loop", "indirect": "outside/x"}).items():
            file[name] = h5py.SoftLink(target)
    for name in (
        "plot/hard",
        "/plot/soft",
        "plot/relative",
        "alias/counts",
        "same/counts",
        "alias",
    ):
        assert_array_equal(io.read(f"a.h5:{name}").values, CUBE)
    assert_array_equal(io.read("a.h5").values, CUBE)
    assert_rejected("a.h5:loop", "no variable loop")
    assert_rejected("a.h5:indirect", "another file")
    with pytest.raises(io.FileError, match="another file"):
        io.write("a.h5:outside/y", CUBE)


def test_hdf5_scale_and_fill_attributes():
    with h5py.File("a.h5", "w") as file:
        file["packed"], file["single"] = np.int16([4, -32768, 30000]), np.float32([1, 1e20])
        file["packed"].attrs.update(scale_factor=[2.5], add_offset=10, _FillValue=np.int16(-32768))
        file["single"].attrs["missing_value"] = 1e20
    assert_array_equal(io.read("a.h5:packed").values, [20, np.nan, 75010])
    assert_array_equal(io.read("a.h5:single").values, np.float32([1, np.nan]), strict=True)


@pytest.mark.parametrize("do_compression", [False, True])
def test_matlab_structs(do_compression):
    inner = {"z": CUBE[0] * 1j, "A": scipy.sparse.eye_array(3).tocsc(), "empty": []}
    trials = np.array([(CUBE[0],), (CUBE[1],)], [("x", object)])
    arrays = {"d": {"y": CUBE, "fs": 360, "units": "mV", "inner": inner}, "trials": trials}
    scipy.io.savemat("a.mat", arrays, do_compression=do_compression)
    assert_array_equal((data := io.read("a.mat:d.y")).values, CUBE)
    assert (data.rate, data.units) == (360, ("mV",))
    assert_array_equal(io.read("a.mat:d.inner.z").values, CUBE[0] * 1j)
    assert_array_equal(io.read("a.mat:d.inner.A").values, np.eye(3))
    assert_array_equal(io.read("a.mat:trials(2).x").values, CUBE[1])
    assert_rejected("a.mat:d.w", r"no variable d.w; it holds d.y \(3, 4, 5\)")
    scipy.io.savemat("a.mat", {"d": {"y": CUBE, "fs": 360}})
    for spec in ("a.mat", "a.mat:d"):
        assert_array_equal(io.read(spec).values, CUBE)


@pytest.mark.parametrize("dense", [np.zeros((3, 4)), np.eye(3, 4) * 2j, np.eye(3, 4, dtype=bool)])
def test_matlab_sparse_variants(dense):
    matrix = scipy.sparse.csc_array(dense)
    scipy.io.savemat("v5.mat", {"A": matrix})
    write_matlab_73("v73.mat")
    with h5py.File("v73.mat", "r+") as file:
        class_name = np.bytes_("logical" if dense.dtype == bool else "double")
        file.create_group("A").attrs.update(MATLAB_class=class_name, MATLAB_sparse=3)
        file["A/jc"] = matrix.indptr.astype("u8")
        if matrix.nnz:
            file["A/ir"] = matrix.indices.astype("u8")
            parts = np.rec.fromarrays([matrix.data.real, matrix.data.imag], names="real,imag")
            file["A/data"] = matrix.data.astype("u1") if dense.dtype == bool else parts
    for name in ("v5.mat", "v73.mat"):
        assert_array_equal(io.read(name).values, dense, strict=True)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000, 0])
def test_wav_written_to_a_pipe(size):
    stored = np.array([[0, 8192], [-16384, 4096], [1, 2]], "<i2")
    scipy.io.wavfile.write("a.wav", 8000, stored)
    content = bytearray(Path("a.wav").read_bytes())
    Path("a.wav").write_bytes(content[:-4])
    assert_rejected("a.wav", "truncated")
    struct.pack_into("<I", content, 4, min(size + 36, 0xFFFFFFFF))
    struct.pack_into("<I", content, 40, size)
    Path("a.wav").write_bytes(content)
    assert_array_equal(io.read("a.wav")[1:], stored[1:] / 32768)


@pytest.mark.parametrize("directory", ["run [1]", "a*?", "a::b"])
@pytest.mark.parametrize("length", [" 4", " 0", ""])
def test_wfdb_in_any_directory_with_any_declared_length(directory, length):
    Path(directory).mkdir()
    np.array([10, -20, 30, 45], "<i2").tofile(f"{directory}/r.dat")
    Path(directory, "r.hea").write_text(f"# note\nr 1 250{length}\nr.dat 16 10/mV 16 0 0 0 0 I\n")
    assert_array_equal(io.read(f"{directory}/r.hea")[1:, 0], [-2, 3, 4.5])


def test_wfdb_segments():
    stored = np.arange(10).reshape(5, 2)
    write_wfdb_record(stored, name="s1")
    write_wfdb_record(stored[:3, :1], name="s2", gain="50(0)/mV")
    Path("fixed.hea").write_text("fixed/2 2 250 10\ns1 5\ns1 5\n")
    Path("layout.hea").write_text(
        "layout 2 250 0\n" + "".join(f"~ 0 100/mV 12 0 0 0 0 V{n}\n" for n in (2, 1))
    )
    Path("variable.hea").write_text("variable/4 2 250 10\nlayout 0\ns1 5\n~ 2\ns2 3\n")
    for name in ("fixed", "variable"):
        expected = wfdb.read_record(name, layout="uniform").signals.values
        assert_array_equal(io.read(name).values, expected)
        assert_array_equal(io.read(name)[4:9, 1], expected[4:9, 1])
    assert_array_equal(io.read("variable.hea:V2").values, expected[:, :1])
    assert {"s1.hea", "s1.dat", "s2.dat"} <= {path.name for path in io.files("variable")}
    Path("gap.hea").write_text(f"gap/3 2 250\nlayout 0\ns1 5\n~ {10**12}\n")
    assert_rejected("gap", "header declares")
    Path("s1.hea").write_text(Path("s1.hea").read_text().replace("V2", "V1"))
    assert_rejected("s1.hea:V1", "2 leads are named V1")

"""Sample files as other programs write them, and a shared assertion."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from pycsx import io


def assert_rejected(spec, cause):
    with pytest.raises(io.FileError, match=f"^{re.escape(spec)}: .*{cause}"):
        io.read(spec).values  # noqa: B018


def write_wfdb_record(stored, sample_format=16, name="rec", gain="100(7)/mV"):
    """Pack `stored`, of shape [time, leads], according to the WFDB specification."""
    flat = stored.ravel()
    if sample_format == 212:
        a, b = (np.pad(flat, (0, len(flat) % 2)) & 0xFFF).reshape(-1, 2).T
        packed = np.stack([a & 255, (a >> 8) | (b >> 8 << 4), b & 255], axis=1).astype("u1")
        raw = packed.tobytes()[: -(-3 * len(flat) // 2)]
    else:
        raw = flat.astype("<i4").view("u1").reshape(-1, 4)[:, : sample_format // 8].tobytes()
    Path(f"{name}.dat").write_bytes(raw)
    lines = [f"{name} {stored.shape[1]} 250 {len(stored)}"]
    for index, lead in enumerate(stored.T):
        checksum = lead.sum().astype(np.int16)
        lines.append(f"{name}.dat {sample_format} {gain} 12 0 {lead[0]} {checksum} 0 V{index + 1}")
    Path(f"{name}.hea").write_text("\r\n".join(lines) + "\r\n")


def write_matlab_73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            stored = np.atleast_2d(array).T
            if stored.dtype.kind == "c":
                stored = np.rec.fromarrays([stored.real, stored.imag], names="real,imag")
            file.create_dataset(name, data=stored).attrs["MATLAB_class"] = np.bytes_("double")
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")

"""The real scans of the CT, lensless and single-pixel pages, under DATA/imaging."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from pycsx import imaging


def get_data_directory():
    """Return the directory in the environment variable PYCSX_DATA, or skip the benchmark."""
    if "PYCSX_DATA" not in os.environ:
        pytest.skip("PYCSX_DATA is not set")
    return Path(os.environ["PYCSX_DATA"])


def load_tooth(directory, binning):
    """Return the first slice's sinogram, centered on the rotation axis, and its angles."""
    with h5py.File(directory / "imaging/tooth.h5") as file:
        frames = [file["exchange"][name][:, 0] for name in ("data", "data_white", "data_dark")]
        angles = file["exchange/theta"][:]
    sinogram = imaging.compute_attenuation(*frames)[:, :592]
    return sinogram.reshape(len(angles), -1, binning).mean(axis=2), angles


def load_diffusercam(directory, binning):
    """Return the point spread function with a sum of 1, and the capture, less the background."""
    data = np.load(directory / "imaging/diffusercam.npz")
    psf, capture = (
        (data[name] - 34).reshape(300 // binning, binning, -1, binning).mean(axis=(1, 3))
        for name in ("psf", "capture")
    )
    return psf / psf.sum(), capture

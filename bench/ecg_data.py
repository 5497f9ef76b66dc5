"""MIT-BIH records for the ECG benchmarks."""

import argparse
from pathlib import Path

import numpy as np

import pycsx
from pycsx import telemetry

METADATA = {"rate": 360, "units": "mV"}
FRAME = 512
TEST_RECORDS = (101, 107, 113, 118, 200, 210, 232, 233)


def create_parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", help=".npz with `signals` in ADC counts and their `records`")
    arguments.add_argument("--model", required=True, help="a Codec; trained here if it is absent")
    return arguments


def load_records(path):
    """The training records with their patients' labels, and the test records, in mV."""
    with np.load(path) as file:
        x, records = (file["signals"].astype(np.float32) - 1024) / 200, file["records"]
    test = np.isin(records, TEST_RECORDS)
    return x[~test], np.where(records == 202, 201, records)[~test], x[test]  # both are one patient


def split_frames(x):
    return x[..., : x.shape[-1] // FRAME * FRAME].reshape(-1, FRAME)


def load_or_train_codec(path, training, labels):
    if not Path(path).exists():
        pycsx.save(telemetry.train(training, groups=labels, progress=True, **METADATA), path)
    return pycsx.load(path).requires_grad_(False)

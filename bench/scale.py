"""`pycsx recover` from file to file, against the same solve in memory, and its peak memory.

python -m bench.scale [SIGNALS]
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

_RUN = """
import sys, time, numpy as np, pycsx, pycsx.cli, pycsx.pipelines.batch_recovery
A, y = np.load("A.npy"), np.load("y.npy", mmap_mode="r")
pycsx.lasso(A, y[:64], 0.1), pycsx.uq
y = np.array(y) if sys.argv[1] == "memory" else None
start = time.perf_counter()
if y is None:
    pycsx.cli.app("recover y.npy --matrix A.npy --lam 0.1 -o x.npy".split(), standalone_mode=False)
else:
    pycsx.lasso(A, y, 0.1)
print(time.perf_counter() - start)
"""


def main(count):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((256, 512), np.float32) / 16
    x = rng.standard_normal((4096, 512), np.float32) * (rng.random((4096, 512)) < 34 / 512)
    block = x @ A.T + 0.01 * rng.standard_normal((4096, 256), np.float32)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as directory:
        np.save(Path(directory, "A.npy"), A)
        # The children's peak only rises, so the runs go from the smallest to the largest.
        for mode, blocks in (
            ("file", count // 40960),
            ("file", count // 4096),
            ("memory", count // 4096),
        ):
            signal_count = len(block) * (blocks := max(1, blocks))
            with Path(directory, "y.npy").open("wb") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (signal_count, 256)}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines([block.tobytes()] * blocks)
            output = subprocess.check_output([sys.executable, "-c", _RUN, mode], cwd=directory)
            speed = signal_count / float(output.split()[-1])
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
            print(
                f"{mode:7}{signal_count:>11,} signals {speed:>10,.0f} per second {peak:>7,.0f} MB"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)

"""Estimate the abundances of the USGS library's 498 minerals in a 250 x 190 scene.

python examples/unmixing.py USGS_1995_Library.mat [figure.jpg]

The library is the U.S. Geological Survey's (Clark et al.), as distributed with SUnSAL.
"""

import sys
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import scipy.io
import scipy.ndimage

import pycsx

# The scene, in plain NumPy: patches of four minerals, noise at 40 dB, and a stripe of NaN.
variables = scipy.io.loadmat(sys.argv[1])
library, names = variables["datalib"][:, 3:].astype("f4"), variables["names"][3:]
rng = np.random.default_rng(0)
minerals = rng.choice(library.shape[1], 4, replace=False)
fields = scipy.ndimage.gaussian_filter(rng.standard_normal((250, 190, 4)), (12, 12, 0))
expected = np.exp(2 * fields / fields.std()).astype("f4")
expected /= expected.sum(axis=-1, keepdims=True)
cube = expected @ library[:, minerals].T
cube += 0.01 * np.sqrt(np.mean(cube**2)) * rng.standard_normal(cube.shape, "f4")
cube[120:124] = np.nan

warnings.simplefilter("ignore", pycsx.ConvergenceWarning)  # it would count the NaN pixels
unmix, start = pycsx.unmix, time.perf_counter()
abundances = unmix(library, cube).x
print(f"Unmixed {cube.shape} in {time.perf_counter() - start:.1f} s")

figure, axes = plt.subplots(2, 4, figsize=(8, 5.4), layout="constrained")
for column, mineral in enumerate(minerals):
    for axis, image in zip(
        axes[:, column], (expected[..., column], abundances[..., mineral]), strict=True
    ):
        axis.imshow(image, vmin=0, vmax=1)
        axis.set(xticks=[], yticks=[])
    axes[0, column].set_title(bytes(names[mineral]).decode().split()[0])
axes[0, 0].set_ylabel("True")
axes[1, 0].set_ylabel("Recovered")
figure.savefig(sys.argv[2] if sys.argv[2:] else "unmixing.jpg", dpi=64)

abundances[..., minerals] -= expected
error = np.nanmean(np.square(abundances).sum(axis=-1)) / np.mean(np.square(expected).sum(axis=-1))
print(f"Signal to reconstruction error: {-10 * np.log10(error):.1f} dB")

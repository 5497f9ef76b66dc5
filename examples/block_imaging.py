"""Train a small network to recover an image from 25% of each 33 x 33 block.

python examples/block_imaging.py phi_0_25_1089.mat t91.npz set11.npz

The matrix is ISTA-Net's (Zhang and Ghanem, 2018); T91 and Set11 hold one uint8 image per key. This
trains for under a minute; docs/block-imaging.md has the full run.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import scipy.io

import pycsx
from pycsx import imaging

phi, image = scipy.io.loadmat(sys.argv[1])["phi"], np.load(sys.argv[3])["monarch"]
y = np.pad(image, (0, 8)).reshape(8, 33, 8, 33).swapaxes(1, 2).reshape(8, 8, 1089) @ phi.T

model = pycsx.models.Unrolled(phi, shape=(33, 33), blocks=True)
pycsx.fit(model, imaging.patches(np.load(sys.argv[2]).values(), 66, count=2000), epochs=1)
recovered = imaging.recover_blocks(y, model, image.shape)

print(f"{imaging.psnr(recovered, image):.1f} dB, SSIM {imaging.ssim(recovered, image):.3f}")
plt.imsave("block-imaging.png", np.hstack([image, recovered]), cmap="gray", vmin=0, vmax=255)

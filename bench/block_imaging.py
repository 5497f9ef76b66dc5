"""Trains the unrolled network on T91, and scores it and its baselines on Set11 at 25%.

    python -m bench.block_imaging DATA given|learned|baselines [--epochs 4] [--save MODEL]

DATA holds t91.npz and set11.npz (one uint8 image a key) and phi_0_25_1089.mat.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pywt.data
import scipy.io
import torch

import pycsx
from bench.pictures import plot_panels
from pycsx import imaging


def measure_image(image, phi):
    """ISTA-Net's protocol, in plain NumPy."""
    padded = np.pad(image, [(0, -side % 33) for side in image.shape])
    blocks = padded.reshape(len(padded) // 33, 33, -1, 33).swapaxes(1, 2)
    return (blocks.reshape(*blocks.shape[:2], -1) @ phi.T).astype(np.float32)


def score_images(images, phi, recover):
    rows = []
    for image in images.values():
        y, start = measure_image(image / 255, phi), time.perf_counter()
        estimate = recover(y, image.shape)
        seconds = time.perf_counter() - start
        estimate = estimate.clip(0, 1) * 255
        rows.append([imaging.psnr(estimate, image), imaging.ssim(estimate, image), seconds])
    psnr, ssim, seconds = np.array(rows).T
    return {"psnr": psnr.mean(), "ssim": ssim.mean(), "median_seconds": np.median(seconds)}


def make_linear_decoder(gain):
    def recover(y, shape):
        blocks = (y @ gain).reshape(*y.shape[:2], 33, 33).swapaxes(1, 2)
        return blocks.reshape(33 * len(y), -1)[: shape[0], : shape[1]]

    return recover


def score_baselines(training, images, phi):
    blocks = imaging.patches(training.values(), 33, 40_000).reshape(-1, 1089) / 255
    moments = blocks.T @ blocks
    principal = np.linalg.eigh(moments)[1][:, -len(phi) :].T
    gain = np.linalg.solve(phi @ moments @ phi.T, phi @ moments)
    return {
        "linear MMSE": score_images(images, phi, make_linear_decoder(gain)),
        "PCA": score_images(images, principal, make_linear_decoder(principal)),
        "TV": score_images(images, phi, lambda y, shape: imaging.recover_blocks(y, phi, shape)),
    }


def plot_example(path, phi, model):
    image = pywt.data.camera().reshape(256, 2, 256, 2).mean(axis=(1, 3)) / 255
    y, panels = measure_image(image, phi), {"The scene": (image, 1)}
    for name, estimate in {
        "Back-projection": make_linear_decoder(phi)(y, image.shape),
        "Total variation": imaging.recover_blocks(y, phi, image.shape),
        "Unrolled": imaging.recover_blocks(y, model, image.shape),
    }.items():
        panels[f"{name}: {imaging.psnr(estimate.clip(0, 1), image):.1f} dB"] = (
            estimate.clip(0, 1),
            1,
        )
    plot_panels(path, panels)


def score_network(training, images, phi, options):
    result, start = {}, time.process_time()
    if options.load:
        model = pycsx.load(options.load)
    else:
        torch.manual_seed(0)
        learn = options.job == "learned"
        model = pycsx.models.Unrolled(phi, (33, 33), blocks=True, learn_matrix=learn)
        patches = imaging.patches(training.values(), 66)
        pycsx.fit(
            model, patches, epochs=options.epochs, validation=0.02, checkpoint=options.checkpoint
        )
        result["cpu_minutes"] = (time.process_time() - start) / 60
    if options.save:
        pycsx.save(model, options.save)
    matrix = model.A.matrix.numpy()
    if options.picture:
        plot_example(options.picture, matrix, model)
    return result | score_images(
        images, matrix, lambda y, shape: imaging.recover_blocks(y, model, shape)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("job", choices=["given", "learned", "baselines"])
    parser.add_argument("--epochs", type=int, default=4)
    for name in ("--save", "--load", "--checkpoint", "--picture"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    training, images = (np.load(options.data / name) for name in ("t91.npz", "set11.npz"))
    phi = scipy.io.loadmat(options.data / "phi_0_25_1089.mat")["phi"]
    if options.job == "baselines":
        print(json.dumps(score_baselines(training, images, phi)))
    else:
        print(json.dumps(score_network(training, images, phi, options)))


if __name__ == "__main__":
    main()

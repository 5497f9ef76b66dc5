"""The pictures of the imaging pages."""

import io

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image


def plot_panels(path, panels):
    """`panels` maps each title to an image and its upper limit. 64 gray levels compress well."""
    figure, axes = plt.subplots(
        1, len(panels), figsize=(2.5 * len(panels), 2.85), layout="constrained"
    )
    for axis, (title, (values, upper_limit)) in zip(axes, panels.items(), strict=True):
        axis.imshow(np.abs(values), "gray", vmin=0, vmax=upper_limit)
        axis.set_title(title, fontsize=10)
        axis.axis("off")
    figure.savefig(file := io.BytesIO(), dpi=100)
    Image.open(file).convert("L").point(lambda level: level | 3).save(path, optimize=True)

"""The lines of the manual's table. A row of the scoreboard belongs to the first that matches."""

import re
from typing import NamedTuple


class Summary(NamedTuple):
    title: str
    pattern: str  # searched in "job, case"
    in_readme: bool = False


SUMMARIES = (
    Summary("LASSO, batch of 1,024", r"^lasso: batch 1024", True),
    Summary("LASSO, one signal", r"^lasso: one signal", True),
    Summary("LASSO with lam selected from the data", r"default lasso", True),
    Summary("LASSO, complex, group and joint", r"^group lasso"),
    Summary("LASSO, sparse matrices, paths, phase transitions", r"sparse lasso|: path|^evaluation"),
    Summary("LASSO, random sizes, positivity and unmixing", r"^lasso"),
    Summary("LASSO in a wavelet basis, Fourier samples", r"^wavelet recovery"),
    Summary("LASSO options, gradients, `LassoRegressor`, Dask", r"^interfaces"),
    Summary("Debiased LASSO", r"^debiased lasso"),
    Summary("OMP", r"^sparse recovery"),
    Summary("AMP and VAMP", r"^amp"),
    Summary("Total variation and fused LASSO, one axis", r"^total variation: signals"),
    Summary(
        "Total variation of images: Fourier, blur, patterns, blocks",
        r"^total variation|^imaging: (deconvolve|single pixel|block)|^mri: single coil",
    ),
    Summary("Multi-coil and radial MRI, coil maps, error radii", r"^mri", True),
    Summary("Sparse-view CT and lensless LASSO", r"^imaging"),
    Summary("Fourier, DCT, Hadamard and wavelet operators", r"^operators"),
    Summary("Linear encoding and PCA: one product", r"codec.? (encoding|pca)"),
    Summary("Models, one signal, prepared", r"^prepared", True),
    Summary("Training steps and `fit`", r"^(codec|deep\w+): training step|^training: fit", True),
    Summary("Models, one signal", r"^(codec|deep|lista).*(batch 1$|one tensor)"),
    Summary("DeepCodec and DeepInverse, batch", r"^deep", True),
    Summary("`Codec`, `Refiner` and LISTA, batch", r"^(codec|lista)"),
    Summary("Image DeepCodec and `Unrolled`", r"^image models"),
    Summary("Intervals of models, and calibration", r"^intervals"),
    Summary("`accelerate`, inference and training", r"^networks", True),
    Summary("`conv_stack`", r"^ops: (conv stack|one layer)"),
    Summary("Other ops, one signal", r"^ops.*batch 1$"),
    Summary("Other ops, batch", r"^ops"),
    Summary("Recordings and streams", r"^streams"),
    Summary("Data files, `save`, `load` and `export_onnx`", r"^(files|training)"),
    Summary(
        "`measure` and `recover` with a matrix", r"^commands: (measure|recover(?! with model))"
    ),
    Summary("Commands that import torch", r"^commands"),
)


def find_summary(row):
    """Return the line that includes `row`. A job that no pattern matches gets its own line."""
    name = f"{row['job']}, {row['case']}"
    matches = (summary for summary in SUMMARIES if re.search(summary.pattern, name))
    return next(matches, Summary(row["job"], ""))

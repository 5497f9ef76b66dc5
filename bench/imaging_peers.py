"""CT, deconvolution and total variation in NumPy and SciPy alone, in float32.

Each `iterate_*` yields the iterates of an over-relaxed splitting method, whose step sizes are
arguments. `take_step` returns one of them.
"""

import itertools
import os

import numpy as np
import scipy.fft
import scipy.sparse

RELAXATION = 1.8


def take_step(iterates, count):
    return next(itertools.islice(iterates, count, None))


def configure_peer(iterate, parameters, is_accurate, max_count=600, interval=5):
    """Return the call of `iterate(parameter)` that is accurate in the fewest steps.

    If none is, the first one stops after `max_count` steps, in the peer's favor.
    """
    best = parameters[0]
    for parameter in parameters:
        iterates = itertools.islice(iterate(parameter), 0, max_count, interval)
        if (index := next((i for i, x in enumerate(iterates) if is_accurate(x)), None)) is not None:
            max_count, best = index * interval, parameter

    def run_peer():
        with scipy.fft.set_workers(int(os.environ.get("OMP_NUM_THREADS", -1))):
            return take_step(iterate(best), max_count)

    return run_peer


def compute_differences(x):
    """Return forward differences `[2, ..., H, W]`, which are zero across the border."""
    differences = np.zeros((2, *x.shape), x.dtype)
    np.subtract(x[..., 1:, :], x[..., :-1, :], out=differences[0, ..., :-1, :])
    np.subtract(x[..., 1:], x[..., :-1], out=differences[1, ..., :-1])
    return differences


def compute_divergence(dual):
    divergence = dual[0] + dual[1]
    divergence[..., 1:, :] -= dual[0, ..., :-1, :]
    divergence[..., 1:] -= dual[1, ..., :-1]
    return divergence


def compute_norms(pairs):
    power = pairs.real**2 + pairs.imag**2 if np.iscomplexobj(pairs) else pairs**2
    return np.sqrt(power[0] + power[1])


def compute_variation(x):
    return compute_norms(compute_differences(x)).sum(axis=(-2, -1), dtype=float)


def ascend_dual(dual, scaled_x, lam):
    ascended = compute_differences(scaled_x)
    ascended += dual
    ascended *= RELAXATION * lam / np.maximum(compute_norms(ascended), lam)
    dual *= 1 - RELAXATION
    dual += ascended


def build_projection_matrix(size, angles, center):
    """Joseph's projector as a float32 CSR matrix, with under two entries per pixel and view."""
    rows, columns = np.indices((size, size)).reshape(2, -1) - size // 2
    pixels, blocks = np.tile(np.arange(size**2, dtype=np.int32), 2), []
    for angle in np.deg2rad(angles):
        positions = center + columns * np.cos(angle) - rows * np.sin(angle)
        detectors = np.floor(positions).astype(np.int32) + np.array([[0], [1]], np.int32)
        width = max(abs(np.cos(angle)), abs(np.sin(angle)))
        weights = ((1 - abs(detectors - positions) / width) / width).astype(np.float32).ravel()
        is_kept = (weights > 0) & (detectors.ravel() >= 0) & (detectors.ravel() < size)
        entries = weights[is_kept], (detectors.ravel()[is_kept], pixels[is_kept])
        blocks.append(scipy.sparse.csr_array(entries, shape=(size, size**2)))
    return scipy.sparse.vstack(blocks, format="csr")


def iterate_tomography(A, transposed, y, lam, steps):
    """Chambolle-Pock with diagonal step sizes (2011). `steps` scales those of the two duals."""
    size, (data_factor, dual_step) = round(A.shape[1] ** 0.5), steps
    data_step = data_factor / np.maximum(A @ np.ones(size**2, np.float32), 1e-3)
    step = 1 / (data_factor * (transposed @ np.ones_like(y)) + 8 * dual_step).reshape(size, size)
    x, dual = np.zeros((size, size), np.float32), np.zeros((2, size, size), np.float32)
    data_dual, gain = np.zeros_like(y), RELAXATION * data_step / (1 + data_step)
    while True:
        change = step * (compute_divergence(dual) + (transposed @ data_dual).reshape(size, size))
        yield (output := x + change)
        extrapolated = output + change
        x += RELAXATION * change
        data_dual += gain * (y - A @ extrapolated.ravel() - data_dual)
        ascend_dual(dual, dual_step * extrapolated, lam)


def iterate_orthonormal_rows(apply, apply_adjoint, y, lam, step):
    """Chambolle-Pock with the exact proximal operator of the data term, from the backprojection."""
    x = apply_adjoint(y)
    dual = np.zeros((2, *x.shape), x.dtype)
    while True:
        point = x + step * compute_divergence(dual)
        yield (output := point + apply_adjoint((y - apply(point)) * (step / (1 + step))))
        change = output - x
        ascend_dual(dual, (output + change) / (8 * step), lam)
        x += RELAXATION * change


def compute_response(psf, shape, sensor_shape):
    """Return the smallest fast grid without wrap-around, and the spectrum of `psf` on it."""
    offsets = (np.add(shape, psf.shape) - 1 - sensor_shape) // 2
    sizes = np.maximum(np.add(shape, psf.shape) - 1 - offsets, shape)
    grid = tuple(scipy.fft.next_fast_len(int(size), True) for size in sizes)
    padded = np.pad(psf, [(0, size - taps) for size, taps in zip(grid, psf.shape, strict=True)])
    return grid, scipy.fft.rfft2(np.roll(padded, -offsets, (0, 1)))


def iterate_deconvolution(psf, y, shape, lam, steps):
    """The ADMM of DiffuserCam (Antipa et al., 2018): total variation of a non-negative scene."""
    (grid, response), (data_step, dual_step, sign_step) = (
        compute_response(psf, shape, y.shape),
        steps,
    )
    scene, sensor = tuple(map(slice, shape)), tuple(map(slice, y.shape))
    rows, columns = np.fft.fftfreq(grid[0])[:, None], np.fft.rfftfreq(grid[1])
    laplacian = 4 - 2 * np.cos(2 * np.pi * rows) - 2 * np.cos(2 * np.pi * columns)
    gains = (1 / (data_step * abs(response) ** 2 + dual_step * laplacian + sign_step)).astype("f4")
    x, sign_dual = np.zeros((2, *grid), np.float32)
    dual, conjugate = np.zeros((2, *shape), np.float32), response.conj()
    misfit, data_dual = y.copy(), np.zeros_like(y)
    while True:
        mismatch = -sign_dual
        mismatch[scene] += compute_divergence(dual)
        spectrum = scipy.fft.rfft2(mismatch) + conjugate * scipy.fft.rfft2(data_dual, grid)
        spectrum *= gains
        change = scipy.fft.irfft2(spectrum, grid)
        fitted = scipy.fft.irfft2(spectrum * response, grid, overwrite_x=True)[sensor]
        extrapolated = x + 2 * change
        x += RELAXATION * change
        yield x[scene]
        data_dual += RELAXATION * data_step / (1 + data_step) * (misfit - 2 * fitted - data_dual)
        misfit -= RELAXATION * fitted
        ascend_dual(dual, dual_step * extrapolated[scene], lam)
        extrapolated *= RELAXATION * sign_step
        np.minimum(extrapolated[scene], -RELAXATION * sign_dual[scene], out=extrapolated[scene])
        sign_dual += extrapolated


def iterate_fista(psf, y, lam):
    """The non-negative LASSO, for a scene of the sensor's shape."""
    (grid, response), (height, width) = compute_response(psf, y.shape, y.shape), y.shape
    step = 1 / float(abs(response).max()) ** 2
    scaled_conjugate = step * response.conj()

    def filter_image(image, spectrum):
        return scipy.fft.irfft2(scipy.fft.rfft2(image, grid) * spectrum, grid)[:height, :width]

    x = point = np.zeros_like(y)
    for count in itertools.count():
        yield x
        descent = filter_image(y - filter_image(point, response), scaled_conjugate)
        previous, x = x, (point + descent - step * lam).clip(min=0)
        point = x + count / (count + 3) * (x - previous)

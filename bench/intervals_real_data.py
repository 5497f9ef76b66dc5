"""Coverage and width on real data: `python -m bench.intervals_real_data DATA [SECTION ...]`.

DATA holds mitbih.npz, riboflavin.npz, set11.npz, brain_mri.npz, cifar10_gray_test.npz and
imaging/. "/ constant" is the median radius over the smallest constant radius that reaches 95% in
the same groups. "cost" is a ratio of CPU times.
"""

import argparse
import functools
import time
import warnings
from pathlib import Path

import numpy as np
import skimage.data
import skimage.transform
import torch

import pycsx
from pycsx import imaging, sensing, uq
from pycsx.uq.groups import find_groups

ECG_TEST_RECORDS = (101, 107, 113, 118, 200, 210, 232, 233)
FRAME_LENGTH = 256


def print_row(*cells):
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def score_groups(errors, radius, groups):
    """Return each group's coverage, and the median radius over the constant radius."""
    errors, radius = np.asarray(errors), np.asarray(radius)
    masks = {name: np.asarray(mask).reshape(errors.shape) for name, mask in groups.items()}
    constant = max(np.quantile(errors[mask], 0.95) for mask in masks.values())
    coverages = {name: float((errors <= radius)[mask].mean()) for name, mask in masks.items()}
    return coverages, float(np.median(radius) / constant)


def print_signal_row(label, intervals, x, *extra_cells):
    groups = find_groups(x.flatten(1), x.shape[1:])
    coverages, width = score_groups((intervals.center - x).abs(), intervals.radius, groups)
    cells = coverages["all"], coverages["peaks"], coverages["edges"], min(coverages.values())
    print_row(label, *cells, f"{width:.2f}", *extra_cells)


def add_noise(y, sigma):
    return y + sigma * torch.randn_like(y)


def fit_linear_estimator(A, x, sigma):
    inverse = torch.linalg.lstsq(add_noise(A(x), sigma), x.flatten(1)).solution
    return lambda y: y @ inverse


def run_calibrated(directory):
    data = np.load(directory / "mitbih.npz")
    records = torch.from_numpy((data["signals"].astype(np.float32) - 1024) / 200)
    is_test = np.isin(data["records"], ECG_TEST_RECORDS)

    def draw_frames(rows, count):
        frames = rows.unfold(1, FRAME_LENGTH, 1)
        return frames[torch.randint(len(rows), (count,)), torch.randint(frames.shape[1], (count,))]

    training, known = draw_frames(records[~is_test], 3000), draw_frames(records[~is_test], 500)
    x, sigma = draw_frames(records[is_test], 1000), 0.005
    gaussian = sensing.Gaussian(64, FRAME_LENGTH)
    samples = sensing.Matrix(torch.eye(FRAME_LENGTH)[sensing.random_mask(FRAME_LENGTH, 96)])
    print_row("problem", "all", "peaks", "edges", "worst", "/ constant")
    for name, A, basis in (("64 Gaussian rows", gaussian, "db4"), ("96 samples", samples, "dct")):
        lasso = pycsx.Lasso(A, basis=basis)
        methods = {
            "linear": fit_linear_estimator(A, training, sigma),
            f"LASSO in {basis}": lambda y, lasso=lasso: lasso(y, 0.02, tol=1e-2),
        }
        for method, recover in methods.items():
            calibration = uq.calibrate(recover, A, known, add_noise(A(known), sigma))
            intervals = calibration(add_noise(A(x), sigma))
            print_signal_row(f"`calibrate`, ECG, {name}, {method}", intervals, x)
        intervals = uq.debiased_lasso(A, add_noise(A(x[:200]), sigma), basis=basis)
        infinite = f"{intervals.radius.isinf().double().mean():.0%} infinite"
        print_signal_row(f"`debiased_lasso`, ECG, {name}, {basis}", intervals, x[:200], infinite)
    images = np.load(directory / "cifar10_gray_test.npz")["images"][:4000] / np.float32(255)
    training, known, x = torch.from_numpy(images).split([3000, 500, 500])
    A = sensing.Gaussian(256, (32, 32))
    calibration = uq.calibrate(fit_linear_estimator(A, training, 0), A, known, A(known))
    print_signal_row("`calibrate`, CIFAR-10, 256 Gaussian rows, linear", calibration(A(x)), x)


def load_riboflavin(directory):
    design = np.load(directory / "riboflavin.npz")["X"]
    return (design - design.mean(axis=0)) / design.std(axis=0)


def draw_coefficients(design, count, nonzero_count, amplitude, seed=0):
    random = np.random.default_rng(nonzero_count + seed)
    ranks = random.random((count, design.shape[1])).argsort(axis=1)
    x = (amplitude * (ranks < nonzero_count)).astype(np.float32)
    return x, x @ design.T + random.normal(size=(count, len(design))).astype(np.float32)


def score_regression(center, radius, selected, x):
    """Return the coverage of all and of non-zero entries, the FDR, the power and the width."""
    coverages, width = score_groups(abs(center - x), radius, {"all": x == x, "non-zero": x != 0})
    proportions = (selected & (x == 0)).sum(axis=1) / np.maximum(selected.sum(axis=1), 1)
    power = float(selected[x != 0].mean())
    return *coverages.values(), float(proportions.mean()), f"{power:.2f}", f"{width:.2f}"


def run_riboflavin(directory):
    design = load_riboflavin(directory)
    solver = uq.DebiasedLasso(design)
    print_row("non-zeros", "size", "all", "non-zero", "FDR", "power", "/ constant", "finite")
    for nonzero_count, amplitude in ((3, 1), (3, 4), (6, 2), (10, 1), (10, 4)):
        x, y = draw_coefficients(design, 200, nonzero_count, amplitude)
        intervals = solver(y)
        scores = score_regression(intervals.center, intervals.radius, intervals.support(0.05), x)
        print_row(nonzero_count, amplitude, *scores, f"{np.isfinite(intervals.radius).mean():.0%}")


def run_hidimstat(directory):
    """On 200 columns, because hidimstat's time grows faster than the square of their number."""
    import hidimstat
    import scipy.stats

    design = load_riboflavin(directory)[:, :200]
    x, y = draw_coefficients(design, 20, 5, 2)

    def fit_ours(response):
        intervals = uq.debiased_lasso(design, response, intercept=True)
        return intervals.center, intervals.radius, intervals.p_values()

    def fit_peer(response, **options):
        model = hidimstat.DesparsifiedLasso(random_state=0, **options)
        model.fit_importance(design.astype(float), response.astype(float))
        lower, upper = model.confidence_bound_min_, model.confidence_bound_max_
        return (lower + upper) / 2, (upper - lower) / 2, model.pvalues_

    print_row("method", "all", "non-zero", "FDR", "power", "/ constant", "radius")
    methods = {
        "`debiased_lasso`": fit_ours,
        "hidimstat": fit_peer,
        "hidimstat, `dof_ajdustement=True`": functools.partial(fit_peer, dof_ajdustement=True),
    }
    for name, fit in methods.items():
        center, radius, p_values = (np.stack(part) for part in zip(*map(fit, y), strict=True))
        selected = scipy.stats.false_discovery_control(p_values, axis=1) <= 0.05
        scores = score_regression(center, radius, selected, x)
        print_row(name, *scores, f"{np.median(radius):.2f}")


def run_total_variation(directory):
    shape, photographs = (64, 64), np.load(directory / "set11.npz")
    images = [photographs[name] / 255 for name in ("boats", "parrots", "peppers256")]
    images = [*images, skimage.data.shepp_logan_phantom()]
    x = torch.tensor(np.stack([skimage.transform.resize(image, shape) for image in images])).float()
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(64)] * 2))
    density = np.where(frequency > 0, (0.03 + frequency) ** -1.5, 1e9)
    operators = {
        "30% Gaussian rows": sensing.Gaussian(1228, shape),
        "25% of Fourier": sensing.Fourier(sensing.random_mask(shape, 1024, 0, density), real=True),
        "24 CT views": sensing.Radon(shape, torch.arange(24) * 7.5),
    }
    print_row("problem", "all", "peaks", "edges", "worst", "/ constant", "/ error")
    for name, A in operators.items():
        row_norm = float((A.compute_column_norms().square().sum() / A.shape[0]).sqrt())
        y = add_noise(A.apply(x.flatten(1)), 0.02 * row_norm)
        intervals = uq.estimate_intervals(pycsx.tv, A, y, progress=False)
        errors = (intervals.center - x).abs().flatten(1).quantile(0.95, dim=1)
        ratios = intervals.radius.flatten(1).median(dim=1).values / errors
        print_signal_row(name, intervals, x, f"{ratios.min():.2f} to {ratios.max():.2f}")


def print_scan_row(label, scan, radius, truth, lesions=None, *extra_cells):
    groups = imaging.regions(truth) | ({} if lesions is None else {"lesions": lesions})
    coverages, width = score_groups(abs(scan.image - truth), radius, groups)
    cells = (coverages.get(name, "") for name in ("object", "edges", "peaks", "lesions"))
    print_row(label, *cells, f"{width:.2f}", *extra_cells)


def draw_lesions(images, random):
    """Return masks of 5-pixel crosses, 40 in each image's object."""
    rows, columns = np.indices(images.shape[1:])
    masks = np.zeros(images.shape, bool)
    for mask, is_object in zip(masks, imaging.regions(images)["object"], strict=True):
        for row, column in random.choice(np.argwhere(is_object), 40):
            mask |= abs(rows - row) + abs(columns - column) <= 1
    return masks


def run_mri(directory):
    random = np.random.default_rng(0)
    print_row("problem", "object", "edges", "peaks", "lesions", "/ constant", "cost")
    samples = np.fromfile(directory / "imaging/full.cfl", np.complex64)
    kspace = samples.reshape(8, 180, 230).swapaxes(1, 2)
    coil_images = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, (1, 2))), (1, 2))
    rows, columns = np.indices(kspace.shape[1:])
    is_central = abs(columns - 89.5) < 10
    masks = {
        "Poisson disc, 12%": np.load(directory / "imaging/cartesian_ksp.npy")[0] != 0,
        "every 4th line": (columns % 4 == 0) | is_central,
        "2 x 2": ((rows | columns) % 2 == 0) | (is_central & (abs(rows - 114.5) < 10)),
    }
    for name, mask in masks.items():
        start = time.process_time()
        scan = imaging.mri(kspace * mask, mask, coils="auto")
        middle = time.process_time()
        radius = imaging.estimate_error_radius(scan)
        cost = f"{(time.process_time() - middle) / (middle - start):.1f}"
        truth = (scan.slices[0].maps[0].numpy().conj() * coil_images).sum(axis=0)
        print_scan_row(f"`estimate_error_radius`, 8 coils, {name}", scan, radius, truth, None, cost)

    data = np.load(directory / "brain_mri.npz")
    images, mask = data["images"] / 255, data["mask_30"]

    def reconstruct(truth):
        noise = random.normal(size=(2, *truth.shape)) * 0.02 / 2**0.5
        samples = mask * np.fft.fft2(truth + noise[0] + 1j * noise[1])
        return imaging.mri(samples.astype(np.complex64), mask)

    known_scan = reconstruct(images[:20:2])
    lesions = draw_lesions(images[20::3], random)
    truth = images[20::3] + np.geomspace(0.05, 0.4, len(lesions))[:, None, None] * lesions
    start = time.process_time()
    scan = reconstruct(truth)
    middle = time.process_time()
    radius = imaging.estimate_error_radius(scan)
    cost = f"{(time.process_time() - middle) / (middle - start):.1f}"
    print_scan_row("`estimate_error_radius`, one coil, 30%", scan, radius, truth, lesions, cost)
    for has_lesions in (True, False):
        radius = imaging.calibrate_mri(known_scan, images[:20:2], lesions=has_lesions)(scan)
        print_scan_row(f"`calibrate_mri(lesions={has_lesions})`", scan, radius, truth, lesions, "")


SECTIONS = {
    "calibrated": run_calibrated,
    "riboflavin": run_riboflavin,
    "hidimstat": run_hidimstat,
    "tv": run_total_variation,
    "mri": run_mri,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", uq.IntervalWarning)
    for name in arguments.sections or SECTIONS:
        torch.manual_seed(0)
        SECTIONS[name](arguments.data)
        print()


if __name__ == "__main__":
    main()

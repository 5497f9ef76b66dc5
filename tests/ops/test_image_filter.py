import numpy as np
import pytest
import scipy.fft
import torch

from pycsx.ops.image_filter import filter_on_grid, find_fast_size

GRIDS = [(8, 9), (15, 16), (10, 128), (48, 25), (27, 120), (64, 32), (7, 22), (30,), (4, 5, 6)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_every_combination_of_terms_matches_numpy(device, dtype, grid):
    random, axes = np.random.default_rng(sum(grid)), range(-len(grid), 0)
    response = np.fft.rfftn(random.normal(size=grid))
    gains, weights = abs(np.fft.rfftn(random.normal(size=(3, *grid)), axes=axes)), random.random(3)

    def convert(array):
        precision = dtype.to_complex() if np.iscomplexobj(array) else dtype
        return torch.tensor(array).to(device, precision)

    for has_signal, has_measurement, factors in ((1, 0, gains[0]), (0, 1, None), (1, 1, gains)):
        shapes = [tuple(random.integers(1, np.add(grid, 1)).tolist()) for _ in range(4)]
        shapes[has_signal], shapes[3 - has_measurement] = grid, grid
        signal, measurement = (random.normal(size=(3, *shape)) for shape in shapes[:2])
        weighted = (measurement.T * weights).T
        spectrum = has_signal * np.fft.rfftn(signal, grid, axes)
        spectrum += has_measurement * response.conj() * np.fft.rfftn(weighted, grid, axes)
        spectrum *= 1 if factors is None else factors
        results = filter_on_grid(
            grid,
            convert(signal) if has_signal else None,
            convert(measurement) if has_measurement else None,
            response=convert(response),
            gains=None if factors is None else convert(factors),
            measurement_weights=convert(weights),
            filtered_shape=shapes[2],
            convolved_shape=shapes[3],
        )
        for actual, shape, factor in zip(results, shapes[2:], (1, response), strict=True):
            expected = np.fft.irfftn(spectrum * factor, grid, axes)
            error = actual.cpu().numpy() - expected[:, *map(slice, shape)]
            assert abs(error).max() < 20 * torch.finfo(dtype).eps * abs(expected).max()


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_large_image_is_the_same_with_threads_and_in_a_batch(batch):
    x, gains = torch.randn(batch, 130, 150), torch.fft.rfft2(torch.randn(135, 160)).abs()
    results, thread_count = [], torch.get_num_threads()
    try:
        for count, images in ((1, x[:1]), (2, x)):
            torch.set_num_threads(count)
            results += filter_on_grid((135, 160), images, gains=gains, filtered_shape=(130, 150))
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(results[0][0], results[1][0])


def test_fast_sizes_are_those_of_scipy():
    for size in (*range(1, 300), 4097, 1_000_001):
        assert find_fast_size(size) == scipy.fft.next_fast_len(size, real=True)


def test_nan_stays_in_its_own_strided_image():
    x = torch.randn(12, 3, 20).permute(1, 2, 0)
    x[1, 3, 4] = torch.nan
    (filtered,) = filter_on_grid((20, 12), x, filtered_shape=(20, 12))
    assert filtered[1].isnan().all() and torch.allclose(filtered[::2], x[::2], atol=1e-5)


def test_an_image_that_exceeds_the_grid_is_rejected():
    with pytest.raises(ValueError, match=r"fit in the grid \(8, 8\), got \(9, 8\)"):
        filter_on_grid((8, 8), torch.ones(1, 9, 8), filtered_shape=(8, 8))

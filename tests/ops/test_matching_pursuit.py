import numpy as np
import pytest
import torch
from sklearn.linear_model import orthogonal_mp

from pycsx.ops.matching_pursuit import omp_reference, solve_omp
from tests.helpers import compute_error, make_sparse_signals


def make_problem(m, n, noise, dtype):
    columns = torch.nn.functional.normalize(torch.randn(n, m, dtype=dtype))
    x = make_sparse_signals(6, n, density=0.1 * min(1, m / n)).to(dtype)
    x[:, 0] = 1
    y = x @ columns + noise * torch.randn(6, m, dtype=dtype)
    norms = y.norm(dim=1, keepdim=True) * torch.linspace(0.5, 2, 6, dtype=dtype)[:, None]
    return columns, x / norms, y / norms


def run_kernel(device, columns, y, count, target=0.0, selects_count=False, has_gram=True):
    columns, y = columns.to(device), y.to(device)
    gram = columns @ columns.T if has_gram else None
    outputs = solve_omp(y, columns, gram, y.new_ones(len(columns)), target, count, selects_count)
    return [tensor.cpu() for tensor in outputs]


def run_reference(columns, y, count, target=0.0, selects_count=False):
    columns = columns.double()
    functions = columns.__getitem__, lambda r: r @ columns.T
    return omp_reference(y.double(), *functions, target, count, selects_count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("has_gram", [True, False])
@pytest.mark.parametrize(("m", "n", "count"), [(33, 71, 9), (50, 7, 7), (3, 2, 1)])
def test_fixed_count_matches_scikit_learn(device, dtype, has_gram, m, n, count):
    columns, _, y = make_problem(m, n, 0.05, dtype)
    expected = torch.from_numpy(
        orthogonal_mp(columns.T.double().numpy(), y.T.double().numpy(), n_nonzero_coefs=count).T
    )
    for x, residual_norm, counts in (
        run_kernel(device, columns, y, count, has_gram=has_gram),
        run_reference(columns, y, count),
    ):
        assert compute_error(x, expected) < 1e-5
        assert compute_error(residual_norm, (y - expected @ columns.double()).norm(dim=1)) < 1e-5
        assert counts.tolist() == [count] * len(y)


def test_target_residual_matches_scikit_learn(device):
    columns, _, y = make_problem(40, 90, 1e-5, torch.float32)
    expected = orthogonal_mp(columns.T.double().numpy(), y.T.double().numpy(), tol=1e-3**2).T
    np.testing.assert_allclose(run_kernel(device, columns, y, 40, 1e-3)[0], expected, atol=1e-6)


@pytest.mark.parametrize("noise", [1e-5, 0.02, 0.3])
def test_selected_count_matches_the_reference(device, noise):
    columns, _, y = make_problem(60, 100, noise, torch.float32)
    x, _, counts = run_kernel(device, columns, y, 45, selects_count=True)
    expected, _, expected_counts = run_reference(columns, y, 45, selects_count=True)
    assert counts.tolist() == expected_counts.tolist()
    assert compute_error(x, expected) < 1e-5


def test_noiseless_signals_are_recovered_exactly(device):
    columns, x, y = make_problem(60, 100, 0, torch.float32)
    assert compute_error(run_kernel(device, columns, y, 45, selects_count=True)[0], x) < 1e-6


def test_dependent_columns_and_zero_signals_end_the_pursuit(device):
    columns = torch.tensor([[1.0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 1, 0]])
    x, residual_norm, counts = run_kernel(
        device, columns, torch.tensor([[0.6, 0, 0.8], [0, 0, 0]]), 3
    )
    np.testing.assert_allclose(x, [[0.6, 0, 0, 0], [0, 0, 0, 0]])
    np.testing.assert_allclose(residual_norm, [0.8, 0])
    assert counts.tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("m", "n", "count"), [(200, 1003, 60), (300, 130, 130), (60, 4001, 35)])
def test_lookahead_selects_the_same_columns(dtype, m, n, count):
    """At these sizes a CPU eliminates the rows of likely columns in advance."""
    columns, _, y = make_problem(m, n, 0.05, dtype)
    x, _, counts = run_kernel("cpu", columns, y, count)
    assert (counts == count).all()
    assert compute_error(x, run_reference(columns, y, count)[0]) < 1000 * torch.finfo(dtype).eps

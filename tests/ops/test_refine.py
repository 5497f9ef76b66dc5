import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from pycsx.ops import backend
from pycsx.ops.refine import refine_estimate, refine_reference
from pycsx.ops.window_network import add_window_detail, add_window_detail_in_torch


def make_problem(n=10, m=3, batch=2, window=4, windows=5, width=6, stages=2):
    sizes = (width, window), (width, width), (window, width)
    layers = [torch.randn(stages + 1, *size) / size[1] ** 0.5 for size in sizes]
    indices, matrices = torch.randint(n, (window, windows)), torch.randn(1 + stages, m, n) / n**0.5
    return [*torch.randn(2, n, batch), indices, layers, matrices[0], matrices[1:].mT]


def move_problem(problem, device, dtype):
    return tree_map(lambda t: t.to(device, dtype if t.is_floating_point() else None), problem)


def assert_matches_reference(problem, device, dtype):
    actual = refine_estimate(*move_problem(problem, device, dtype))
    expected = refine_reference(*problem)
    tolerance = 100 * torch.finfo(dtype).eps * (1 + float(expected.nan_to_num().norm()))
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=0, atol=tolerance, equal_nan=True
    )


@given(
    sizes=st.tuples(
        st.integers(1, 40),
        st.integers(1, 9),
        st.sampled_from([0, 1, 3, 16, 70, 131]),
        st.integers(1, 8),
        st.sampled_from([1, 7, 16, 67]),
        st.integers(1, 14),
        st.integers(0, 2),
    ),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_matches_reference_and_confines_nan_to_its_signal(device, sizes, dtype):
    coarse, detail, indices, layers, matrix, backprojections = make_problem(*sizes)
    coarse[:, 1:2] = torch.nan
    assert_matches_reference(
        [coarse, detail, indices, layers, matrix, backprojections], device, dtype
    )


@pytest.mark.parametrize("width", [48, 130], ids=["default", "wider than a block"])
def test_layer_widths(device, width):
    assert_matches_reference(make_problem(40, 5, 9, 32, 16, width), device, torch.float32)


def test_invalid_index_gives_nan_on_cuda(device):
    if backend.supports_cpu_kernels(torch.ones(1, device=device)):
        pytest.skip("the CPU raises IndexError")
    problem = make_problem()
    problem[2][0, 0] = 1 << 40
    assert refine_estimate(*move_problem(problem, device, torch.float32)).isnan().all()


@pytest.mark.parametrize(
    ("index", "corrupt"),
    [
        (1, lambda detail: detail[1:]),
        (2, lambda indices: indices + 10),
        (2, lambda indices: indices - 10),
        (2, lambda indices: indices.int()),
        (3, lambda layers: [layer[:1] for layer in layers]),
        (4, lambda matrix: matrix.double()),
    ],
)
def test_rejects_invalid_arrays(index, corrupt):
    arguments = make_problem()
    arguments[index] = corrupt(arguments[index])
    with pytest.raises((ValueError, IndexError), match=r"must be torch|must index"):
        refine_estimate(*arguments)


@given(
    n=st.integers(16, 40),
    batch=st.sampled_from([0, 1, 9]),
    window=st.sampled_from([3, 8, 19]),
    windows=st.sampled_from([1, 8, 80]),
    width=st.integers(1, 35),
)
def test_window_network_and_its_gradients(n, batch, window, windows, width):
    problem = move_problem(make_problem(n, 1, batch, window, windows, width), "cpu", torch.float64)
    x, detail, indices, layers = problem[:4]
    indices[:, 0] = torch.arange(window) % n  # consecutive indices take another path
    inputs = [tensor.clone().requires_grad_() for tensor in (x, detail, *(w[0] for w in layers))]
    grad, results = torch.randn_like(x), []
    for function in (add_window_detail, add_window_detail_in_torch):
        out = function(*inputs[:2], indices, inputs[2:])
        results.append([out, *torch.autograd.grad(out, inputs, grad)])
    torch.testing.assert_close(*results)


def test_window_network_has_second_and_batched_derivatives():
    x, detail, indices, layers = move_problem(make_problem(), "cpu", torch.float64)[:4]
    inputs = [tensor.clone().requires_grad_() for tensor in (x, detail, *(w[0] for w in layers))]

    def run_network(x, detail, *weights):
        return add_window_detail(x, detail, indices, weights)

    assert torch.autograd.gradcheck(run_network, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run_network, inputs, fast_mode=True)

"""CUDA-specific behavior. The `device` fixture tests the values of the CUDA kernels."""

import math
import shutil

import pytest
import torch
from torch.utils._pytree import tree_map_only

import native_build
from pycsx import amp, lasso, models, ops, sensing, solve
from pycsx.ops import backend
from pycsx.ops.check import check_kernels
from pycsx.penalties import L1
from pycsx.solvers import CoordinateDescent
from tests import emulator
from tests.helpers import compute_error, make_random_layers, make_sparse_signals
from tests.ops.samples import SAMPLES
from tests.ops.test_conv_stack import check
from tests.ops.test_conv_stack_lanes import check_lane_gradients, check_lanes, make_stack
from tests.ops.test_refine import assert_matches_reference, make_problem

BARRIERS = [
    (str(path.relative_to(native_build.SOURCES)), number)
    for path in sorted(native_build.SOURCES.glob("**/*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line
]


def run_rearrange():
    x = torch.randn(1, 100_000)
    assert torch.equal(ops.rearrange(x, 8), ops.reference.rearrange(x, 8))


def run_conv_stack():
    for method in ("spectral", "direct"):
        check(torch.randn(3, 6, 100), *make_random_layers((6, 7, 5), 9), [0.1, 0.5], "cpu", method)


def run_hadamard():
    x = torch.randn(1, 8192)
    torch.testing.assert_close(ops.hadamard(x), ops.reference.hadamard(x))


def run_haar_shrinkage():
    x, threshold = torch.randn(20, 20, dtype=torch.complex64), torch.tensor(1.0)
    expected = ops.parallel_imaging.shrink_haar_reference(x, threshold)
    torch.testing.assert_close(ops.parallel_imaging.shrink_haar(x, threshold), expected)


def run_message_passing():
    A = sensing.Gaussian(70, 100, complex=True)
    x = make_sparse_signals(1, 100, complex_=True)
    assert compute_error(amp(A, A(x), tol=1e-2).x, x) < 0.02
    model = models.LISTA(A, 3, "alista").eval()  # support selection runs many reductions
    with torch.no_grad():
        actual = model(A(x))
    expected, _ = torch.func.jvp(model, (A(x),), (A(x),))  # forward mode runs in torch
    assert compute_error(actual, expected) < 1e-4


def run_greedy_descent():
    A, x = torch.randn(50, 600) / 7, torch.zeros(1, 600).index_fill(1, torch.tensor([1, 300]), 1)
    assert lasso(A, x @ A.T, 0.2).iterations <= 2


def run_lanes():
    check_lanes(torch.randn(32, 3, 96), make_stack((3, 4, 2), 49))


def run_lane_gradients():
    check_lane_gradients(torch.randn(128, 5, 64), make_stack((5, 4, 2), 49))


def run_wide():
    check_lanes(torch.randn(96, 17, 150), make_stack((17, 16), 70), kernel="wide")


def run_refine():
    assert_matches_reference(make_problem(window=12, width=20), "cpu", torch.float32)


# For each file or directory of csrc that has barriers, a workload that depends on all of them.
WORKLOADS = {
    "conv_stack/cuda/lane_block.cuh": run_lanes,
    "conv_stack/cuda_lanes_backward.cu": run_lane_gradients,
    "conv_stack/cuda_wide.cu": run_wide,
    "mixed_lasso": run_greedy_descent,
    "refine": run_refine,
    "conv_stack": run_conv_stack,
    "core": run_message_passing,
    "haar_shrinkage": run_haar_shrinkage,
    "hadamard": run_hadamard,
    "rearrange": run_rearrange,
}


def run_both_orders(route, workload, **settings):
    for order in (False, True):
        with emulator.use_emulator(reversed=order, multiprocessors=1, **settings) as emulated:
            route(emulated)
            workload()


@pytest.mark.parametrize(("path", "line"), BARRIERS)
def test_emulator_catches_each_removed_barrier(route, path, line):
    workload = WORKLOADS.get(path) or WORKLOADS[path.partition("/")[0]]
    run_both_orders(route, workload)
    with pytest.raises((AssertionError, RuntimeError)):
        run_both_orders(route, workload, skipped_file=path.encode(), skipped_line=line)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_whole_and_partial_packets(device, dtype, offset):
    def make_input(*shape):
        values = torch.randn(math.prod(shape) + offset, dtype=dtype, device=device)
        return values[offset:].view(shape)

    for batch, rows, columns in (9, 64, 8), (700, 3, 3), (2, 3001, 2), (1, 70, 132), (2, 3, 2052):
        x = make_input(batch, rows * columns)
        assert torch.equal(ops.rearrange(x, columns), ops.reference.rearrange(x, columns))
    for shape in (3, 2), (5, 64), (9, 512), (3, 2048):
        x = make_input(*shape)
        torch.testing.assert_close(ops.hadamard(x), ops.reference.hadamard(x))
    for shape in (), (701,), (7, 1):
        x, threshold = make_input(7, 701), make_input(*shape).abs()
        inputs, grad = [x.requires_grad_(), threshold.requires_grad_()], make_input(7, 701)
        actual, expected = (
            (out := function(*inputs), *torch.autograd.grad(out, inputs, grad))
            for function in (ops.soft_threshold, ops.reference.soft_threshold)
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("shared_limit", [1 << 10, 227 << 10])
def test_tiles_in_global_memory_and_in_opt_in_shared_memory(route, shared_limit):
    def run_workload():
        for method in ("spectral", "direct"):
            check(
                torch.randn(1, 8, 2000),
                *make_random_layers((8, 8, 2), 17),
                [0.1, 1.0],
                "cpu",
                method,
            )

    run_both_orders(route, run_workload, shared_limit=shared_limit)


def test_lasso_retries_a_dense_signal_at_full_capacity(route):
    y = make_sparse_signals(16, 600, density=0.01)
    y[3] = 1 + torch.rand(600)
    with emulator.use_emulator(multiprocessors=1) as emulated:
        route(emulated)
        result = solve(torch.eye(600), y, L1(), 0.1, algorithm=CoordinateDescent())
    assert result.converged.all()
    assert compute_error(result.x, torch.nn.functional.softshrink(y, 0.1)) < 1e-2


@pytest.mark.parametrize("name", SAMPLES)
def test_launches_on_the_given_device_and_stream(route, name):
    initial = {"current_device": 0, "launch_device": -1, "launch_stream": 0}
    with emulator.use_emulator(device=1, stream=0x5EED, **initial) as emulated:
        route(emulated)
        getattr(ops, name)(*SAMPLES[name]())
        state = emulator.get_settings()
        assert (state.launch_device, state.launch_stream, state.current_device) == (1, 0x5EED, 0)


@pytest.mark.parametrize("index", [0, 1])
def test_creates_a_context_only_on_the_given_device(route, index):
    with emulator.use_emulator(device=index, current_device=-1, initialized_devices=0) as emulated:
        route(emulated)
        ops.hadamard(torch.ones(4))
        state = emulator.get_settings()
        assert (state.initialized_devices, state.current_device) == (1 << index, -1)


def test_self_check_passes_and_detects_a_wrong_kernel(route, monkeypatch):
    assert all(check.passed for check in check_kernels())
    with emulator.use_emulator() as emulated:
        route(emulated)
        monkeypatch.setattr("pycsx.ops._hadamard.hadamard", torch.neg)
        assert {check.kernel for check in check_kernels() if not check.passed} == {"hadamard"}


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        (35, "CUDA 12.0, which is newer than the NVIDIA driver; update the driver.*older nvcc"),
        (209, "no kernels for this GPU.*PYCSX_CUDA_ARCHS"),
        (222, "update the driver.*PYCSX_CUDA_ARCHS.*compile PTX"),
    ],
    ids=["insufficient_driver", "no_kernel_image", "unsupported_ptx_version"],
)
def test_installation_errors_give_advice(route, status, advice):
    with emulator.use_emulator(launch_error=status) as emulated:
        route(emulated)
        with pytest.raises(RuntimeError, match=advice):
            ops.rearrange(torch.zeros(4), 2)


def test_kernel_query_does_not_load_the_cuda_module(monkeypatch):
    monkeypatch.delattr(backend, "load_cuda_backend")
    assert backend.supports_cpu_kernels(torch.ones(1))
    assert not backend.supports_cpu_kernels(torch.ones(1, device="meta"))


def test_missing_cuda_module_gives_advice(monkeypatch):
    monkeypatch.setattr(backend, "is_cuda_built", lambda: False)
    with pytest.raises(RuntimeError, match="built without CUDA kernels; put nvcc on the PATH"):
        backend.load_cuda_backend.__wrapped__()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_nvcc_built_the_kernels():
    if not native_build.list_cuda_backends():
        pytest.skip("CUDA is disabled or unsupported")
    assert backend.load_cuda_backend().kernels.list_targets()[-1].startswith("sm_")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_side_stream_on_every_gpu():
    for index in range(torch.cuda.device_count()):
        x = torch.empty(1 << 22, device=f"cuda:{index}")
        with torch.cuda.stream(torch.cuda.Stream(x.device)):
            for value in range(1, 101):
                assert (ops.soft_threshold(x.fill_(value), 1) == value - 1).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", SAMPLES)
def test_replays_from_a_cuda_graph(name):
    x, *arguments = tree_map_only(torch.Tensor, torch.Tensor.cuda, SAMPLES[name]())
    getattr(ops, name)(x, *arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = getattr(ops, name)(x, *arguments)
    x.normal_()
    graph.replay()
    assert torch.equal(out, getattr(ops, name)(x, *arguments))

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pycsx import ops
from pycsx.ops import backend
from tests.helpers import make_random_layers, run_python
from tests.ops.samples import SAMPLES


@pytest.fixture(params=SAMPLES)
def name(request):
    return request.param


def require_grad(arguments):
    return tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, arguments)


def compute_gradients(out, arguments):
    leaves = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    return torch.autograd.grad(out.abs().square().sum(), leaves)


def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.pycsx, name), require_grad(SAMPLES[name]()))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_to_one_graph(name):
    compiled = torch.compile(getattr(ops, name), fullgraph=True, backend="aot_eager")
    first, *rest = SAMPLES[name]()
    for batch in (5, 3):
        arguments = require_grad((first[:batch].clone(), *rest))
        actual, expected = compiled(*arguments), getattr(ops.reference, name)(*arguments)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            compute_gradients(actual, arguments),
            compute_gradients(expected, arguments),
            atol=1e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_a_dynamic_batch_size(name, strict):
    x, *rest = SAMPLES[name]()

    class Network(torch.nn.Module):
        def forward(self, x):
            return getattr(ops, name)(x, *rest)

    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(Network(), (x,), dynamic_shapes=shapes, strict=strict)
    x = torch.randn(7, *x.shape[1:])
    torch.testing.assert_close(program.module()(x), getattr(ops.reference, name)(x, *rest))


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_modes(name, context):
    arguments = SAMPLES[name]()
    expected = getattr(ops.reference, name)(*arguments)
    with context():
        torch.testing.assert_close(getattr(ops, name)(*arguments), expected)
        torch.testing.assert_close(getattr(torch.ops.pycsx, name)(*arguments), expected)


def test_autocast_accepts_the_half_precision_of_earlier_layers():
    x, *layers = SAMPLES["conv_stack"]()
    x = x.bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        actual = ops.soft_threshold(ops.conv_stack(x, *layers), 0.1)
    expected = ops.reference.soft_threshold(ops.reference.conv_stack(x.float(), *layers), 0.1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradients(actual, x), compute_gradients(expected, x))


def test_gradient_of_a_plain_sum_and_of_a_transpose(name):
    arguments = require_grad(SAMPLES[name]())
    for reduce in (torch.sum, lambda out: out.mT.cumsum(-1)):
        actual, expected = (
            compute_gradients(reduce(getattr(namespace, name)(*arguments)), arguments)
            for namespace in (ops, ops.reference)
        )
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_zero_gradient_without_data(name):
    arguments = require_grad(SAMPLES[name]())
    getattr(ops, name)(*arguments).sgn().sum().backward()
    assert not arguments[0].grad.any()


def make_large_problem():
    return torch.randn(200, 4, 128), *make_random_layers((4, 8, 4), 33), [0.1, 1.0]


def test_python_threads():
    x, *layers = make_large_problem()
    batches = [x[:size] for size in (200, 1, 77, 16)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: ops.conv_stack(batch, *layers), batches))
    assert all(
        torch.equal(actual, ops.conv_stack(batch, *layers))
        for actual, batch in zip(results, batches, strict=True)
    )


def test_forked_workers_do_not_hang():
    x, *layers = make_large_problem()
    expected = ops.conv_stack(x, *layers)

    def collate(_):
        torch.set_num_threads(2)
        return ops.conv_stack(x, *layers)

    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), [expected, expected])


@pytest.mark.parametrize("importer", ["parent", "child"])
def test_forked_child_runs_torch_and_pycsx_after_the_parent_used_threads(importer):
    output = run_python(f"""
import os, signal, torch
torch.set_num_threads(2)
x = torch.ones(1 << 20)
if {importer == "parent"}:
    import pycsx
x.exp()
if not os.fork():
    signal.alarm(60)  # ends a deadlocked child
    import pycsx
    print(int(pycsx.ops.soft_threshold(x + 1, 1).sum()), flush=True)
    os._exit(0)
print(os.wait()[1], int((x + 1).sum()), torch.get_num_threads())
""")
    assert output.split() == [str(1 << 20), "0", str(2 << 20), "2"]


def test_import_and_use_do_not_change_process_settings():
    run_python("""
import os, pycsx, sys
assert "torch" not in sys.modules
affinity = os.sched_getaffinity(0)
from pycsx import ops
import torch
threads = torch.get_num_threads()
ops.soft_threshold(torch.ones(1 << 20), 0.5)
assert (torch.get_num_threads(), os.sched_getaffinity(0)) == (threads, affinity)
assert not torch.cuda.is_initialized()
maps = {line.split()[-1] for line in open("/proc/self/maps")}
assert len([path for path in maps if "libgomp" in path]) == 1, maps
assert not [path for path in maps if "_native/cuda" in path]
""")


def test_instruction_set_can_be_forced():
    code = "from pycsx.ops import backend; print(backend.cpu.name)"
    assert run_python(code, env=os.environ | {"PYCSX_ISA": "Baseline"}) == "baseline"
    with pytest.raises(ValueError, match=r"PYCSX_ISA must be one of baseline.*got 'mmx'"):
        backend.load_cpu_backend("mmx")


def test_memory_beyond_the_output_does_not_grow_with_the_batch():
    extra = run_python("""
import resource, torch, pycsx
torch.set_num_threads(2)
model, x = pycsx.models.DeepCodec(2).requires_grad_(False), torch.ones(100_000, 512)
model(x[:2])
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
before = peak()
model(x)
print(peak() - before - x.nbytes)
""")
    assert int(extra) < 8e6

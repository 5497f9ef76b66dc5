"""Durations come from a simulated clock, so no test depends on the machine's speed."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pycsx
from pycsx import models, sensing
from pycsx.evaluation import benchmark_latency, benchmark_ops, timing
from pycsx.evaluation.benchmarks import comparisons, op_cases, scaling


class SimulatedClock:
    """Replaces the `time` module. Each reading takes `resolution` seconds."""

    def __init__(self):
        self.now, self.resolution, self.spin_end = 0.0, 0.05, 0.0

    def perf_counter(self):
        self.now += self.resolution
        return self.now

    def process_time(self):
        """Another thread uses the CPU until `spin_end`."""
        return min(self.now, self.spin_end)

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimulatedClock()
    for module in (timing, scaling):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_exponents_of_known_costs(clock):
    clock.resolution = 0

    def run_quadratic(x):
        clock.sleep(1e-7 * x.shape[1] ** 2)
        return np.ones((x.shape[1],) * 2)

    def run_linear(A, y):
        clock.sleep(1e-4 * A.shape[1])
        return y @ A

    result = pycsx.benchmark_scaling([run_quadratic, run_linear], [1024, 256, 512], batch_sizes=64)
    assert result.time_exponents == pytest.approx({"run_quadratic": 2, "run_linear": 1})
    assert result.memory_exponents == pytest.approx({"run_quadratic": 2, "run_linear": 1}, abs=0.02)
    assert result.points[0].peak_bytes == pytest.approx(8 * 256**2, rel=0.01)
    assert result.points[3].peak_bytes == pytest.approx(4 * 64 * 256, rel=0.02)
    assert str(result).splitlines()[1].split() == [
        "run_quadratic",
        "6,553.6",
        "26,214.4",
        "104,857.6",
        "2.00",
    ]


@given(st.floats(-1, 3), st.integers(2, 9))
def test_fit_recovers_any_power_law(exponent, count):
    sizes = [3**power for power in range(count)]
    costs = [0.01 * size**exponent for size in sizes]
    assert scaling.fit_exponent([*sizes, 10**6], [*costs, math.nan]) == pytest.approx(
        exponent, abs=1e-9
    )


def test_batch_size_and_threads_reach_the_method():
    seen, thread_count = set(), torch.get_num_threads()

    def record_call(x):
        seen.add((*x.shape, torch.get_num_threads()))

    assert (
        pycsx.benchmark_scaling(record_call, batch_sizes=[1, 8], threads=1).variable == "batch_size"
    )
    assert pycsx.benchmark_scaling(record_call, 64, threads=[1, 3]).variable == "threads"
    assert seen == {(1, 512, 1), (8, 512, 1), (16, 64, 1), (16, 64, 3)}
    assert torch.get_num_threads() == thread_count


def test_every_method_is_timed_without_training():
    names = [m.name for m in models.list_methods() if m.resolve().__module__.startswith("pycsx.")]
    result = pycsx.benchmark_scaling(names, 64, batch_sizes=2)
    assert {point.method: point.error for point in result.points} == dict.fromkeys(names)
    assert all(point.peak_bytes >= 2 * 64 * 4 for point in result.points)


def test_modules_get_inputs_that_fit_their_first_layer():
    modules = {
        "1-D": torch.nn.Conv1d(3, 2, 3).double(),
        "2-D": torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Conv2d(2, 2, 3)),
        "linear": torch.nn.Linear(48, 4),
        "codec": models.PCA(48, 6),
        "image codec": models.DeepCodec((2, 2), channels=3),
        "recovery": models.LinearMMSE(sensing.Gaussian(12, 48)),
    }
    result = pycsx.benchmark_scaling(modules)
    assert [(point.length, point.error) for point in result.points] == [(48, None)] * 6
    assert not modules["codec"].fitted and modules["1-D"].training


def test_failed_and_slow_points_leave_the_others(clock, tmp_path):
    def fail_when_long(x):
        if x.shape[1] > 64:
            raise RuntimeError("too long")

    methods = {
        "$": fail_when_long,
        "slow": lambda x: clock.sleep(x.shape[1] / 16),
        "lasso": "lasso",
    }
    result = pycsx.benchmark_scaling(methods, [32, 64, 1 << 20], batch_sizes=1, max_seconds=1e4)
    errors = [point.error for point in result.points]
    assert errors[:3] == [None, None, "RuntimeError: too long"]
    assert "skipped" in errors[5] and errors[6:8] == [None, None]
    assert json.loads(result.to_json())["points"][2]["seconds"] is None
    assert "$ at N 1,048,576: RuntimeError: too long" in str(result)
    assert len(result.plot(tmp_path / "plot.png").axes) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [32, 64], "threads": [1, 2]}, "only one of"),
        ({"lengths": []}, "lengths must have at least one"),
        ({"lengths": [0]}, "each of lengths must be at least 1"),
        ({"ratio": 0.5}, "ratio must be samples for each measurement"),
        ({"operator": "radon"}, "operator must be one of gaussian"),
        ({"methods": "unknown"}, "must be one of lasso"),
        ({"methods": "lasso", "lengths": 1 << 20}, "a dense matrix may have 67,108,864 entries"),
        ({"device": "cuda:99"}, "cuda:99` is not available"),
    ],
)
def test_bad_scaling_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        pycsx.benchmark_scaling(**arguments)


def test_percentiles_and_fastest_form(clock):
    clock.resolution, durations = 0, iter(np.tile([0.001] * 19 + [0.009], 1000))
    forms = {"slow": lambda: clock.sleep(0.008), "fast": lambda: clock.sleep(0.004)}
    row = comparisons.compare_calls("job", lambda: clock.sleep(next(durations)), forms, 1, "cpu")
    assert (row.pycsx.median, row.pycsx.percentile_99) == pytest.approx((0.001, 0.009))
    assert (row.torch_form, row.speedup) == ("fast", pytest.approx(4))


def test_a_round_starts_after_the_peers_threads_stop_spinning(clock):
    clock.resolution, overlaps = 0, []

    def run_subject():
        overlaps.append(clock.now < clock.spin_end)
        clock.sleep(0.01)

    def run_peer():
        clock.sleep(0.01)
        clock.spin_end = clock.now + 0.1

    timing.time_calls({"subject": run_subject, "peer": run_peer})
    assert overlaps and not any(overlaps)


def test_ops_are_checked_against_torch(monkeypatch):
    result = benchmark_ops(shapes=[(3, 64), (2, 24)], channels=[2, 3], taps=5, seconds=0)
    assert [row.name for row in result.rows if row.error] == ["hadamard, 2 x 24"]
    assert sum(row.torch is not None for row in result.rows) == 2 * len(op_cases.OP_CASES) - 1
    monkeypatch.setattr(pycsx.ops, "soft_threshold", lambda x, threshold: x)
    assert "must match softshrink" in benchmark_ops("soft_threshold", [(1, 8)]).rows[0].error


def test_latency_has_a_row_for_each_direction():
    result = benchmark_latency(["pca", "linear-mmse", "omp", "deepcodec"], 50, 2.5, seconds=0)
    rows = [(row.name, bool(row.pycsx), bool(row.torch)) for row in result.rows]
    assert rows == [
        ("pca, encode", True, True),
        ("pca, decode", True, True),
        ("linear-mmse", True, True),
        ("omp", True, False),
        ("deepcodec", False, False),
    ]
    assert "deepcodec: ValueError: ratios must be whole numbers" in str(result)


def test_commands(command, monkeypatch):
    monkeypatch.syspath_prepend(".")  # restores sys.path, to which the command appends
    pycsx.fit(codec := models.PCA(16, 4), torch.randn(100, 16))
    pycsx.save(codec, "pca.safetensors")
    Path("user_methods.py").write_text("def square(x):\n    return x * x\n")
    table = command(
        "bench scaling --methods pca.safetensors,user_methods:square --batch-sizes 1,4 "
        "-o s.json --plot s.png"
    )
    points = json.loads(Path("s.json").read_text())["points"]
    assert [(p["length"], p["batch_size"], p["error"]) for p in points[:3]] == [
        (16, 1, None),
        (16, 4, None),
        (16, 1, None),
    ]
    assert "user_methods:square" in table and Image.open("s.png").format == "PNG"
    rows = json.loads(command("bench ops --ops hadamard --shapes 2x8 --json --plot o.svg"))["rows"]
    assert (rows[0]["name"], rows[0]["torch_form"]) == ("hadamard, 2 x 8", "matmul")
    assert "pca.safetensors (length 16), decode" in command(
        "bench latency --methods pca.safetensors"
    )
    for line, message in [
        ("latency --methods pca.safetensors -o pca.safetensors", "is also an input"),
        ("scaling --lengths 8,16 --threads 1,2", "only one of --lengths, --batch-sizes and"),
        ("scaling --lengths 1k", "--lengths must be integers"),
        ("scaling --methods user_methods:cube", "cannot be imported"),
        ("ops --ops fft", "--ops must be some of conv_stack"),
        ("paper table1", "table1 needs --data"),
    ]:
        assert message in command(f"bench {line}", fails=True)

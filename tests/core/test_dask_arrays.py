import os

import dask.array as da
import distributed
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pycsx
from tests.helpers import run_python

RNG = np.random.default_rng(0)
A = RNG.standard_normal((20, 40))
Y = (RNG.standard_normal((6, 4, 40)) * (RNG.random((6, 4, 40)) < 0.1)) @ A.T


class UnpickleCounter:
    """Appends a character to `log` each time that it is unpickled."""

    def __init__(self, log):
        self.log, self.solver = log, pycsx.Lasso(A)

    def __setstate__(self, state):
        self.__dict__ = state
        with self.log.open("a") as file:
            file.write("x")

    def __call__(self, y):
        return self.solver(y, 0.1).x


@pytest.mark.parametrize("chunks", [(2, 3, 20), (6, 4, 7)])
@pytest.mark.parametrize(
    "options", [{"lam": 0.1}, {"lam": RNG.random((6, 4))}, {"lam": 1, "joint": True}]
)
def test_lasso_gives_lazy_results(chunks, options):
    lazy, eager = (pycsx.lasso(A, y, **options) for y in (da.from_array(Y, chunks), Y))
    for name in ("x", "converged", "lam"):
        actual, expected = getattr(lazy, name), getattr(eager, name)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_allclose(actual.compute(), expected, atol=1e-6)


def test_one_signal_and_a_model():
    model = pycsx.models.LISTA(A, layers=2).eval()
    for y in (Y[0, 0], Y):
        assert_allclose(model(da.from_array(y, 3)).compute(), model(y), atol=1e-3)


def test_nothing_is_computed_early_but_bad_arguments_raise():
    def fail(block):
        raise AssertionError

    y = da.from_array(Y, 2).map_blocks(fail, meta=Y[:0])
    assert pycsx.vamp(A, y).x.shape == (6, 4, 40)
    with pytest.raises(ValueError, match=r"to match A of shape \(19, 40\)"):
        pycsx.lasso(A[:19], y)


def test_a_cluster_gets_the_function_once_per_worker(tmp_path):
    x = pycsx.map_chunks(UnpickleCounter(log := tmp_path / "log"), da.from_array(Y, (1, 1, 20)))
    # In-process workers avoid the import time; over TCP they still pickle all that they send.
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster),
    ):
        assert_allclose(x.compute(), pycsx.lasso(A, Y, 0.1).x, atol=1e-6)
    assert 1 <= len(log.read_text()) <= 3  # the scheduler and two workers, for 24 chunks


def test_cluster_workers_use_the_threads_of_omp_num_threads(tmp_path):
    code = f"""
import dask.array as da, distributed, numpy as np, pycsx, torch
options = dict(host="127.0.0.1", dashboard_address=None, local_directory={str(tmp_path)!r})
options["scheduler_kwargs"] = dict(dashboard=False, dashboard_address="127.0.0.1:0")
with distributed.Client(n_workers=1, threads_per_worker=1, **options):
    counts = pycsx.map_chunks(lambda y: np.full(len(y), torch.get_num_threads()), da.zeros((2, 3)))
    print(*counts.compute())
"""
    environment = {name: value for name, value in os.environ.items() if name != "MKL_NUM_THREADS"}
    assert run_python(code, env=environment | {"OMP_NUM_THREADS": "2"}) == "2 2"

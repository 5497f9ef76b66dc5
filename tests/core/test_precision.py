import threading

import pytest
import torch

from pycsx._core.precision import use_full_conv_precision, use_full_precision
from tests.helpers import run_python


@use_full_precision
def multiply(a, b):
    return a @ b


@pytest.fixture
def reduced_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_does_not_change_a_product(compiled):
    a, b = torch.randn(2, 16, 16)
    function = torch.compile(multiply, backend="eager", fullgraph=True) if compiled else multiply
    expected = a @ b
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(function(a, b), expected)
        assert (a @ b).dtype is torch.bfloat16


def test_flags_are_restored_after_an_error(reduced_precision):
    @use_full_precision
    def fail():
        raise ValueError(torch.backends.cuda.matmul.allow_tf32)

    with pytest.raises(ValueError, match="False"):
        fail()
    assert torch.get_float32_matmul_precision() == "medium"


def test_flags_stay_overridden_until_the_last_thread_returns(reduced_precision):
    entered, released = threading.Event(), threading.Event()
    first = threading.Thread(target=use_full_precision(lambda: (entered.set(), released.wait(60))))
    first.start()
    entered.wait(60)

    @use_full_precision
    def outlast_first_thread():
        released.set()
        first.join()
        return torch.get_float32_matmul_precision()

    assert outlast_first_thread() == "highest"
    assert torch.get_float32_matmul_precision() == "medium"


def test_fp32_precision_flags_are_overridden_and_restored():
    """In its own process, because torch rejects a mix of its two interfaces to these flags."""
    code = """
import torch
from pycsx._core.precision import use_full_precision
get_precision = lambda: torch.backends.cuda.matmul.fp32_precision
for flags in (torch.backends, torch.backends.cuda.matmul):
    flags.fp32_precision = "tf32"
    print(use_full_precision(get_precision)(), get_precision())
    flags.fp32_precision = "ieee"
    print(get_precision())
"""
    assert run_python(code).split() == ["ieee", "tf32", "ieee"] * 2


def test_cudnn_tf32_is_disabled_and_restored():
    def get_precision():
        return torch.backends.cudnn.conv.fp32_precision

    assert (use_full_conv_precision(get_precision)(), get_precision()) == ("ieee", "tf32")
    assert torch.backends.cudnn.allow_tf32

"""The keyword interface of the native kernels."""

import pytest
import torch

from pycsx.ops import backend

CONTEXT = (1, 0, 0)
hadamard = backend.cpu.typed[torch.float32].hadamard


def test_fields_are_matched_by_name_in_any_order():
    x, out = torch.tensor([[1.0, 1, 1, 1], [2, 0, 0, 0]]), torch.zeros(2, 4)
    uninterned_name = "LENGTH".lower()
    hadamard(CONTEXT, **{uninterned_name: 4}, out=out.data_ptr(), batch=2, x=x.data_ptr())
    assert out.tolist() == [[2, 0, 0, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("positional", "keywords"),
    [
        ((CONTEXT,), ()),
        ((CONTEXT,), ("x", "out", "batch")),
        ((CONTEXT,), ("x", "out", "batch", "size")),
        ((CONTEXT,), ("x", "out", "batch", "length", "size")),
        ((), ("x", "out", "batch", "length")),
    ],
)
def test_missing_or_unknown_field_is_rejected(positional, keywords):
    with pytest.raises(TypeError, match=r"keywords \['x', 'out', 'batch', 'length'\], got"):
        hadamard(*positional, **dict.fromkeys(keywords, 0))


@pytest.mark.parametrize("value", ["4", None, 2**70])
def test_unconvertible_value_names_its_field(value):
    with pytest.raises(TypeError, match=f"cannot convert length={value!r}"):
        hadamard(CONTEXT, x=0, out=0, batch=0, length=value)

import numpy as np
import pytest

from pycsx._core.arguments import as_tensor


@pytest.mark.parametrize("dtype", [np.int16, np.float32, ">f8", np.complex64])
def test_masked_entries_become_nan(dtype):
    array = np.ma.masked_equal(np.array([1, -999, 3], dtype), -999)
    np.testing.assert_array_equal(as_tensor(array, "y"), [1, np.nan, 3])
    assert array.data[1] == -999


def test_masked_array_without_masked_entries_keeps_its_dtype():
    assert as_tensor(np.ma.array([1, 2], np.int16), "y").numpy().dtype == np.int16

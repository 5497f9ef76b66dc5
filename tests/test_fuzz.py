import sys

import pytest

from tests.helpers import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")
def test_damaged_files_return_data_or_raise_a_named_error():
    code = (
        "import runpy, sys; sys.argv[1:] = ['40']; runpy.run_module('tests.fuzz', {}, '__main__')"
    )
    assert run_python(code) == ""

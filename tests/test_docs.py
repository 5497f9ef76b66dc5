"""Runs each page's ```python blocks in order. Those marked ```py need the reader's own data."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(find_code_blocks(page, "python")), page, "exec"), {})


def test_manual_builds_with_no_broken_link(tmp_path):
    command = sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path
    subprocess.run(command, cwd=ROOT, check=True)
    assert "duality gap" in (tmp_path / "api/solvers/index.html").read_text()

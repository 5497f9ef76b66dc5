"""The API reference is generated from docstrings, so they must be complete."""

import importlib
import inspect
import re

import pytest

from tests.helpers import ROOT

PACKAGES = sorted(page.stem for page in ROOT.glob("docs/api/*.md") if page.stem != "index")


def list_omissions(name, target):
    docstring = inspect.getdoc(target) or ""
    if inspect.isclass(target) and (
        issubclass(target, Exception) or "__init__" not in vars(target)
    ):
        return [] if docstring else [f"{name}: no docstring"]
    if inspect.isclass(target):
        docstring += "\n" + (target.__init__.__doc__ or "")
    signature = inspect.signature(target)
    omissions = [
        f"{name}: argument {parameter}"
        for parameter in signature.parameters
        if not parameter.startswith("_")
        and not re.search(rf"^\s+\**{parameter}:", docstring, re.MULTILINE)
    ]
    returns_value = inspect.isfunction(target) and signature.return_annotation is not None
    if returns_value and not re.search(r"^(Returns|Yields):", docstring, re.MULTILINE):
        omissions.append(f"{name}: return value")
    return omissions


@pytest.mark.parametrize("package", PACKAGES)
def test_public_callables_document_their_arguments_and_result(package):
    module = importlib.import_module(f"pycsx.{package}")
    targets = {name: getattr(module, name) for name in module.__all__}
    assert not [
        omission
        for name, target in targets.items()
        if inspect.isclass(target) or inspect.isfunction(target)
        for omission in list_omissions(name, target)
    ]

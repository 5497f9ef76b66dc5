"""Annotations are evaluated on demand, so one that names a typing-only import fails only here."""

import functools
import importlib
import inspect
import pkgutil
import pydoc

import pytest

import pycsx

PACKAGES = ["pycsx"] + [
    module.name
    for module in pkgutil.iter_modules(pycsx.__path__, "pycsx.")
    if module.ispkg and not module.name.startswith("pycsx._")
]


def iter_public_callables(package):
    for name in getattr(package, "__all__", ()):
        if callable(value := getattr(package, name)):
            yield name, value
        for base in value.__mro__ if inspect.isclass(value) else ():
            if base.__module__.startswith("pycsx"):
                for member in vars(base):
                    function = getattr(value, member, None)
                    if isinstance(function, property):
                        function = function.fget
                    elif isinstance(function, functools.cached_property):
                        function = function.func
                    if inspect.isroutine(function) and not member.startswith("_"):
                        yield f"{name}.{member}", function


@pytest.mark.parametrize("package_name", PACKAGES)
def test_every_public_callable_has_a_signature_and_help(package_name):
    failures = {}
    for name, value in iter_public_callables(importlib.import_module(package_name)):
        try:
            assert value.__name__ in pydoc.plain(pydoc.render_doc(value))
            if not (inspect.isclass(value) and issubclass(value, BaseException)):  # built-in types
                inspect.signature(value)
        except Exception as error:
            failures[name] = repr(error)
    assert not failures

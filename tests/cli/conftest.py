import pytest

from pycsx.models import registry


@pytest.fixture
def isolated_registry(monkeypatch):
    """Discard the methods that a test registers."""
    monkeypatch.setattr(registry, "_methods", dict(registry._methods))

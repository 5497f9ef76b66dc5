"""Compressed sensing for PyTorch.

The names in `__init__.pyi` load on first use, so that `pycsx --help` does not import torch.
"""

import lazy_loader

from pycsx._core import fork as _fork  # noqa: F401  (registers its handler before any fork)

__version__ = "0.1.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "LassoRegressor"]  # which needs scikit-learn

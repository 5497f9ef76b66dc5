"""Recovery of batches of signals from a known measurement operator.

The names in `__init__.pyi` load on first use, so that a module that needs no torch imports none.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

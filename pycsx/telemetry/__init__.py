"""Compression of recordings of any length, such as ECG, into files and live streams.

The names in `__init__.pyi` load on first use, so that a job imports only its own modules.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

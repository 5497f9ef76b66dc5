"""Images: blocks, MRI, CT, deconvolution, single-pixel cameras and quality metrics.

The names in `__init__.pyi` load on first use, so that a job imports only its own modules.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

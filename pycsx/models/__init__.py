"""Networks that learn to measure and recover signals. Train them with `pycsx.fit`.

The names in `__init__.pyi` load on first use, so that the registry can be read without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

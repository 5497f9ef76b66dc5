"""File-to-file jobs, one for each command of the command line.

An input path may be `FILE:NAME` for one variable of a file. Every job validates its arguments and
output paths before it computes anything, and replaces an output only when it is complete.

The names in `__init__.pyi` load on first use, so that a job imports only what it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

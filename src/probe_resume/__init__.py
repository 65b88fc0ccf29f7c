"""Batch-evaluate code agents with a critic that probes disposable forks."""

import lazy_loader as _lazy_loader

__version__ = "0.3.0"

# The public names are in __init__.pyi. Each is imported on first use, so that the command starts at once.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

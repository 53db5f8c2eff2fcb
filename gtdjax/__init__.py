"""Gradient-TD learning across thousands of seeds and stepsizes, with the exact theory beside it."""

import lazy_loader

# The public names are listed in __init__.pyi. Loading them on demand keeps the command line quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.2.0"

"""One update of one run, in pure JAX."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, ["clips", "lambdas", "mirrors", "policies", "regularizers", "stepsizes"]
)

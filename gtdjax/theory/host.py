"""Calling JAX functions from the theory's NumPy code."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from gtdjax.core import jaxprs


def on_host(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A JAX function, compiled, that computes in float64 on the CPU and returns NumPy arrays."""
    compiled = jax.jit(jaxprs.detached(function))

    def call(*arguments: PyTree) -> PyTree:
        with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return jax.tree.map(np.asarray, compiled(*arguments))

    return call

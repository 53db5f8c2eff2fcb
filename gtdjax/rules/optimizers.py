"""optax optimisers in place of the plain step θ + α·direction."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.rules.functions import Function


def read(optimizer: Any) -> Function | None:
    """``optimizer`` is a function from a learning rate to an optax optimiser, such as ``optax.adam``."""
    if hasattr(optimizer, "update"):
        raise ValueError(
            "optimizer must take the learning rate, which alpha and beta supply: pass optax.adam, not optax.adam(…); "
            "set its other arguments with functools.partial"
        )
    return None if optimizer is None else Function.of("optimizer", optimizer)


def checked(optimizer: Function, size: int) -> Function:
    def first_step(optimizer: Function, rate: Array, vector: Array, direction: Array) -> Array:
        return _step(optimizer, rate, vector, direction, optimizer(rate).init(vector))[0]

    return optimizer.checked("optimizer", (size,), np.float64(1), np.ones(size), np.ones(size), call=first_step)


def init(optimizer: Function, vector: Array) -> Any:
    def one_run(optimizer: Function, vector: Array) -> Any:
        return optimizer(1.0).init(vector)

    shapes = jax.eval_shape(one_run, jax.tree.map(lambda _: 1.0, optimizer), vector[(..., *[0] * (vector.ndim - 1))])
    return optimizer.mapped(one_run, vector.ndim - 1, vector, shared=_counters(shapes))


def step(optimizer: Function, rate: Array, vector: Array, direction: Array, state: Any) -> tuple[Array, Any]:
    """The vector after one step along ``direction``, which is minus the gradient, and the optimiser's state."""
    arguments = (_step, vector.ndim - 1, rate, vector, direction, state)
    try:
        # A step count kept once for all lanes saves Adam two powers in each.
        return optimizer.mapped(*arguments, shared=(False, _counters(state)))
    except ValueError:
        return optimizer.mapped(*arguments)


def _counters(state: Any) -> Any:
    return jax.tree.map(lambda leaf: bool(jnp.issubdtype(leaf.dtype, jnp.integer)), state)


def _step(optimizer: Function, rate: Array, vector: Array, direction: Array, state: Any) -> tuple[Array, Any]:
    change, following = optimizer(rate).update(-direction, state, vector)
    return jax.tree.map(lambda new, old: new.astype(old.dtype), (vector + change, following), (vector, state))

"""The Euclidean projection on a ball around the origin."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import number
from gtdjax.core.parts import Number
from gtdjax.rules import hints
from gtdjax.rules.lanes import dot


def read_radius(name: str, radius: Any) -> Number:
    """A checked radius, or None for no constraint."""
    radius = None if radius is None else number(name, radius, 0, np.inf, "(]")
    return None if isinstance(radius, float) and radius == np.inf else radius


def beyond_rounding(size: Array, limit: Any) -> Array:
    """Whether a constraint really acts. A point that was just projected may still be outside by a few ulps."""
    return size > limit + 32 * jnp.finfo(size.dtype).eps * jnp.abs(limit)


def onto_ball(vector: Array, radius: Any, count: Array) -> tuple[Array, Array]:
    """Π_B(vector), and ``count`` raised by one where the projection acts. A vector inside keeps every bit."""
    if radius is None:
        return vector, count
    squared = hints.once(dot(vector, vector))
    outside = squared > radius * radius

    def shrink(value: tuple[Array, Array]) -> tuple[Array, Array]:
        vector, count = value
        # The squared norm may overflow although the vector is finite.
        scale = jnp.where(jnp.isinf(squared), 2.0 ** -(0.6 * jnp.finfo(vector.dtype).maxexp // 1), 1)
        length = jnp.sqrt(jnp.where(outside, dot(scale * vector, scale * vector), 1))
        factor = hints.once(jnp.where(outside, jnp.where(outside, radius, 1) * scale / length, 1))
        return vector * factor, count + beyond_rounding(squared, radius * radius).astype(count.dtype)

    return hints.only_if(outside, shrink, (vector, count))

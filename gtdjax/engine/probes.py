"""What the engine records. A probe reads one run's state, and may accumulate over its iterates."""

import abc
from collections.abc import Iterable
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from gtdjax.core.parts import Part
from gtdjax.rules.learner import Learner

Span = Literal["window", "onward"] | None


class Probe(Part):
    """``dims`` names the axes of one run's value.

    ``span`` says which iterates are folded into a total: none, those in the window, or those from its start onward.
    If it ``needs_length``, the total depends on how long the window will be.
    """

    dims: ClassVar[tuple[str, ...]] = ()
    span: ClassVar[Span] = None
    needs_length: ClassVar[bool] = False

    @property
    def scratch(self) -> int:
        """How many numbers reading one run needs beyond its state."""
        return 0

    def start(self, state: PyTree) -> PyTree:
        """The total before any iterate, which is all zeros."""
        return None

    def fold(self, total: PyTree, state: PyTree, count: Array) -> PyTree:
        """The total with this iterate, which is number ``count`` of the span, counting from 1."""
        return total

    @abc.abstractmethod
    def read(self, state: PyTree, total: PyTree, count: Array) -> Array:
        """The value, after ``count`` iterates have been folded."""

    def stored(self, value: Array, count: Array, is_healthy: Array) -> Array:
        """What the result holds for a float. It is ``inf`` for all that is not finite, since means skip NaN."""
        return jnp.where(jnp.isfinite(value), value, jnp.inf)


class Health(Part):
    """Tells from a run's iterates alone whether it has diverged."""

    @abc.abstractmethod
    def __call__(self, learner: Learner, state: PyTree) -> Array:
        """Whether it has not."""


def all_finite(arrays: Iterable[Array]) -> Array:
    finite = jnp.array(True)
    for array in arrays:
        # A sum of zeros and NaNs is vectorised, whereas a long test of all entries is not.
        finite &= jnp.sum(array - array) == 0
    return finite

"""What the engine records. A probe reads one run's state, and may accumulate over its iterates."""

import abc
from typing import ClassVar, Literal

from jax import Array
from jaxtyping import PyTree

from gtdjax.core.parts import Part

Span = Literal["window", "onward"] | None


class Probe(Part):
    """``dims`` names the axes of one run's value.

    ``span`` says which iterates are folded into a total: none, those in the window, or those from its start onward.
    """

    dims: ClassVar[tuple[str, ...]] = ()
    span: ClassVar[Span] = None

    @property
    def scratch(self) -> int:
        """How many numbers reading one run needs beyond its state."""
        return 0

    def start(self, state: PyTree) -> PyTree:
        """The total before any iterate."""
        return None

    def fold(self, total: PyTree, state: PyTree, count: Array) -> PyTree:
        """The total with this iterate, which is number ``count`` of the span, counting from 1."""
        return total

    @abc.abstractmethod
    def read(self, state: PyTree, total: PyTree, count: Array) -> Array:
        """The value, after ``count`` iterates have been folded."""

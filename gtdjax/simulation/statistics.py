"""Probes that accumulate over iterates inside the scan, in constant memory and always in float64."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from gtdjax.core.parts import static
from gtdjax.engine.probes import Probe, Span
from gtdjax.rules import hints
from gtdjax.simulation.measures import Distance, Length, Measure


def _zero(state: Any, *shape: int) -> Array:
    return jnp.zeros(shape + (1,) * state.count.ndim, jnp.float64)


class Mean(Probe):
    """The mean of a measure over the window. A running mean keeps its digits, where a sum would grow."""

    span: ClassVar[Span] = "window"
    measure: Measure

    @property
    def dims(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.measure.dims

    def start(self, state: Any) -> Array:
        return jnp.zeros_like(self.measure(state), jnp.float64)

    def fold(self, total: Array, state: Any, count: Array) -> Array:
        return total + (self.measure(state) - total) * hints.once(1 / count.astype(jnp.float64))

    def read(self, state: Any, total: Array, count: Array) -> Array:
        return total


class Average(Mean):
    """The averaged iterate (3.40): the mean over n₀ ≤ i < n. Up to n₀ it is the iterate itself."""

    span = "onward"

    def read(self, state: Any, total: Array, count: Array) -> Array:
        return jnp.where(count > 0, total, self.measure(state))


class AverageDistance(Average):
    """The distance from the averaged θ to the limit set."""

    dims = ()
    distance: Distance

    def read(self, state: Any, total: Array, count: Array) -> Array:
        return jnp.sqrt(self.distance.squared_from(super().read(state, total, count)))


class Covariance(Probe):
    """The covariance of θ over the window, divided by its length, by Welford's recursion."""

    span = "window"
    dims = ("feature", "feature2")

    def start(self, state: Any) -> tuple[Array, Array]:
        return _zero(state, len(state.theta)), _zero(state, len(state.theta), len(state.theta))

    def fold(self, total: tuple[Array, Array], state: Any, count: Array) -> tuple[Array, Array]:
        mean, scatter = total
        gap, weight = hints.once((state.theta - mean, 1 / count.astype(jnp.float64)))
        return mean + gap * weight, scatter + gap[:, None] * gap[None] * (1 - weight)

    def read(self, state: Any, total: tuple[Array, Array], count: Array) -> Array:
        return total[1] / count


class Largest(Probe):
    """The greatest length in the window."""

    span = "window"
    length: Length

    def start(self, state: Any) -> Array:
        return _zero(state)

    def fold(self, total: Array, state: Any, count: Array) -> Array:
        squared = self.length.squared(state)
        # Written so that NaN wins.
        return jnp.where(squared <= total, total, squared)

    def read(self, state: Any, total: Array, count: Array) -> Array:
        return jnp.sqrt(total)


class TimeWithin(Probe):
    """For each ε, the share of the window in which a length is below ε."""

    span = "window"
    dims = ("epsilon",)
    length: Length
    levels: Any

    def counts(self, state: Any) -> Array:
        return hints.once(self.length.squared(state)) < self.levels**2

    def start(self, state: Any) -> Any:
        return _zero(state, len(self.levels))

    def fold(self, total: Any, state: Any, count: Array) -> Any:
        return total + self.counts(state).astype(jnp.float64)

    def read(self, state: Any, total: Any, count: Array) -> Array:
        return total / count


class Tail(TimeWithin):
    """For each threshold, the share of the window in which a length exceeds it."""

    dims = ("threshold",)

    def counts(self, state: Any) -> Array:
        return ~(hints.once(self.length.squared(state)) <= self.levels**2)


class SegmentsWithin(TimeWithin):
    """For each ε, the share of the window's segments of m consecutive iterates that stay within ε (Theorem 3.3)."""

    segment: Any

    def start(self, state: Any) -> Any:
        return super().start(state), super().start(state)

    def fold(self, total: Any, state: Any, count: Array) -> Any:
        streak = hints.once(jnp.where(self.counts(state), total[0] + 1, 0))
        return streak, total[1] + (streak >= self.segment).astype(jnp.float64)

    def read(self, state: Any, total: Any, count: Array) -> Array:
        return total[1] / (count - self.segment + 1)


class Rate(Probe):
    """The share of the steps between the window's iterates in which a counter in the state rises."""

    span = "window"
    counter: str = static()

    def start(self, state: Any) -> tuple[Array, Array]:
        return _zero(state), _zero(state)

    def fold(self, total: tuple[Array, Array], state: Any, count: Array) -> tuple[Array, Array]:
        now = getattr(state, self.counter).astype(jnp.float64)
        return jnp.where(count == 1, now, total[0]), now

    def read(self, state: Any, total: tuple[Array, Array], count: Array) -> Array:
        return (total[1] - total[0]) / jnp.maximum(count - 1, 1)

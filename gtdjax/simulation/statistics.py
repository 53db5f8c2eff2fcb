"""Probes that accumulate over iterates inside the scan, in constant memory and always in float64."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from gtdjax.core.parts import static
from gtdjax.engine.probes import Probe, Span
from gtdjax.rules.primitives import once
from gtdjax.simulation.measures import Length, Measure, OfTheta


def _zero(*shape: int) -> Array:
    return jnp.zeros(shape, jnp.float64)


class Mean(Probe):
    """The mean of a measure over the window. A running mean keeps its digits, where a sum would grow."""

    span: ClassVar[Span] = "window"
    measure: Measure

    @property
    def dims(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.measure.dims

    def start(self, state: PyTree) -> Array:
        return jnp.zeros_like(self.measure(state), jnp.float64)

    def fold(self, total: Array, state: PyTree, count: Array) -> Array:
        return total + (self.measure(state) - total) * (1 / count.astype(jnp.float64))

    def read(self, state: PyTree, total: Array, count: Array) -> Array:
        return total


class Average(Mean):
    """The averaged iterate (3.40): the mean over n₀ ≤ i < n. Up to n₀ there is none, and it is NaN."""

    span = "onward"

    def stored(self, value: Array, count: Array, is_healthy: Array) -> Array:
        return jnp.where(count > 0, super().stored(value, count, is_healthy), jnp.nan)


class AverageError(Average):
    """An error of the averaged θ."""

    dims = ()
    error: OfTheta

    def read(self, state: PyTree, total: Array, count: Array) -> Array:
        return jnp.sqrt(self.error.squared_from(total))


class Covariance(Probe):
    """The covariance of θ over the window, divided by its length, by Welford's recursion."""

    span = "window"
    dims = ("feature", "feature2")

    def start(self, state: PyTree) -> tuple[Array, Array]:
        return _zero(len(state.theta)), _zero(len(state.theta), len(state.theta))

    def fold(self, total: tuple[Array, Array], state: PyTree, count: Array) -> tuple[Array, Array]:
        mean, scatter = total
        gap = once(state.theta - mean)
        weight = 1 / count.astype(jnp.float64)
        return mean + gap * weight, scatter + gap[:, None] * gap[None] * (1 - weight)

    def read(self, state: PyTree, total: tuple[Array, Array], count: Array) -> Array:
        return total[1] / count


class Largest(Probe):
    """The greatest length in the window."""

    span = "window"
    length: Length

    def start(self, state: PyTree) -> Array:
        return _zero()

    def fold(self, total: Array, state: PyTree, count: Array) -> Array:
        squared = self.length.squared(state)
        # Written so that NaN wins.
        return jnp.where(squared <= total, total, squared)

    def read(self, state: PyTree, total: Array, count: Array) -> Array:
        return jnp.sqrt(total)


class LargestOfAverage(Probe):
    """The greatest length of the average of θ from the window's start, once it holds more than ``settled`` iterates."""

    span = "window"
    needs_length = True
    length: OfTheta
    settled: Array

    def start(self, state: PyTree) -> tuple[Array, Array]:
        return _zero(len(state.theta)), _zero()

    def fold(self, total: tuple[Array, Array], state: PyTree, count: Array) -> tuple[Array, Array]:
        mean, largest = total
        mean = once(mean + (state.theta - mean) * (1 / count.astype(jnp.float64)))
        squared = self.length.squared_from(mean)
        return mean, jnp.where((count <= self.settled) | (squared <= largest), largest, squared)

    def read(self, state: PyTree, total: tuple[Array, Array], count: Array) -> Array:
        return jnp.sqrt(total[1])


class TimeWithin(Probe):
    """For each ε, the share of the window in which a length is below ε."""

    span = "window"
    dims = ("epsilon",)
    length: Length
    levels: Array

    def counts(self, state: PyTree) -> Array:
        return self.length.squared(state) < self.levels**2

    def start(self, state: PyTree) -> PyTree:
        return _zero(len(self.levels))

    def fold(self, total: PyTree, state: PyTree, count: Array) -> PyTree:
        return total + self.counts(state).astype(jnp.float64)

    def read(self, state: PyTree, total: PyTree, count: Array) -> Array:
        return total / count


class Tail(TimeWithin):
    """For each threshold, the share of the window in which a length exceeds it."""

    dims = ("threshold",)

    def counts(self, state: PyTree) -> Array:
        return ~(self.length.squared(state) <= self.levels**2)


class SegmentsWithin(TimeWithin):
    """For each ε, the share of the window's segments of m consecutive iterates that stay within ε (Theorem 3.3)."""

    segment: Array

    def start(self, state: PyTree) -> PyTree:
        return super().start(state), super().start(state)

    def fold(self, total: PyTree, state: PyTree, count: Array) -> PyTree:
        streak = once(jnp.where(self.counts(state), total[0] + 1, 0))
        return streak, total[1] + (streak >= self.segment).astype(jnp.float64)

    def read(self, state: PyTree, total: PyTree, count: Array) -> Array:
        return total[1] / (count - self.segment + 1)


class Rate(Probe):
    """The share of the steps between the window's iterates in which a counter in the state rises."""

    span = "window"
    counter: str = static()

    def start(self, state: PyTree) -> tuple[Array, Array]:
        return _zero(), _zero()

    def fold(self, total: tuple[Array, Array], state: PyTree, count: Array) -> tuple[Array, Array]:
        now = getattr(state, self.counter).astype(jnp.float64)
        return jnp.where(count == 1, now, total[0]), now

    def read(self, state: PyTree, total: tuple[Array, Array], count: Array) -> Array:
        return (total[1] - total[0]) / jnp.maximum(count - 1, 1)

"""Stepsize sequences. A number is a constant stepsize, and any optax schedule serves too."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import number
from gtdjax.core.parts import Number, Part
from gtdjax.rules import hints
from gtdjax.rules.functions import Function

__all__ = ["Custom", "Power", "Schedule"]


class Schedule(Part):
    """Base of stepsize sequences: a function of the count n = 0, 1, …"""

    def __call__(self, count: Array) -> Any:
        raise TypeError(f"{type(self).__name__} must define __call__(count)")

    def checked(self, name: str) -> Self:
        return self


class Power(Schedule):
    """αₙ = scale / (offset + n)^exponent.

    It diminishes slowly enough for Assumption 3.1 if the exponent is in (0, 1], and is square-summable above ½.
    """

    scale: Number
    exponent: Number
    offset: Number = 1.0

    def __post_init__(self) -> None:
        self._set(
            scale=number("scale", self.scale),
            exponent=number("exponent", self.exponent),
            offset=number("offset", self.offset, 0, np.inf, "()"),
        )

    def __call__(self, count: Array) -> Any:
        elapsed = self.offset + jnp.asarray(count, jnp.result_type(self.offset))
        return self.scale * hints.once(jnp.exp(-self.exponent * jnp.log(elapsed)))


class Custom(Schedule):
    """A JAX function of n, such as an optax schedule. A plain function stands for this."""

    function: Any

    def __post_init__(self) -> None:
        self._set(function=Function.of("stepsize", self.function))

    def __call__(self, count: Array) -> Any:
        return self.function.in_lanes(jnp.ndim(count), count)

    def checked(self, name: str) -> Self:
        return self._with(function=self.function.checked(name, (), np.int64(0)))


def read(name: str, stepsize: Any) -> Any:
    if isinstance(stepsize, Schedule):
        return stepsize
    return Custom(stepsize) if callable(stepsize) else number(name, stepsize)


def checked(name: str, stepsize: Any) -> Any:
    return stepsize.checked(name) if isinstance(stepsize, Schedule) else stepsize


def at(stepsize: Any, count: Array, dtype: Any) -> Array:
    """The stepsize of update number ``count``."""
    if isinstance(stepsize, Schedule):
        return hints.once(jnp.asarray(stepsize(count), dtype))
    return jnp.asarray(stepsize, dtype)


def shape_only(stepsize: Any) -> Any:
    """What runs must have in common to share the work of a schedule."""
    if isinstance(stepsize, Power):
        return stepsize._with(scale=None)
    return stepsize if isinstance(stepsize, Schedule) else None

"""Regularisers p(θ). An algorithm subtracts α∇p(θ) from its θ-update (4.1), and so minimises J + p."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from gtdjax.core.checks import number
from gtdjax.core.parts import Number, Part
from gtdjax.problems.instances import Instances
from gtdjax.rules.functions import Function
from gtdjax.rules.lanes import dot, power, total

__all__ = ["Custom", "Power", "Regularizer", "Ridge"]


class Regularizer(Part):
    """Base of regularisers: convex, differentiable functions of θ."""

    def __call__(self, theta: Array) -> Array:
        raise TypeError(f"{type(self).__name__} must define __call__(theta)")

    def gradient(self, theta: Array) -> Array:
        raise TypeError(f"{type(self).__name__} must define gradient(theta)")

    def bind(self, instances: Instances) -> Self:
        return self


class Ridge(Regularizer):
    """p(θ) = ½ · weight · ‖θ‖₂²."""

    weight: Number

    def __post_init__(self) -> None:
        self._set(weight=number("weight", self.weight))

    def __call__(self, theta: Array) -> Array:
        return self.weight * dot(theta, theta) / 2

    def gradient(self, theta: Array) -> Array:
        return self.weight * theta


class Power(Regularizer):
    """p(θ) = weight · Σ|θⱼ|^exponent, for an exponent in (1, 2]. Exponents near 1 favour sparse θ."""

    weight: Number
    exponent: Number

    def __post_init__(self) -> None:
        self._set(weight=number("weight", self.weight), exponent=number("exponent", self.exponent, 1, 2, "(]"))

    def __call__(self, theta: Array) -> Array:
        return self.weight * total(power(jnp.abs(theta), self.exponent))

    def gradient(self, theta: Array) -> Array:
        return self.weight * self.exponent * jnp.copysign(power(jnp.abs(theta), self.exponent - 1), theta)


class Custom(Regularizer):
    """A user's p: a JAX function of one θ (d,) that returns a number. A plain function stands for this."""

    p: Any

    def __post_init__(self) -> None:
        self._set(p=Function.of("regularizer", self.p))

    def __call__(self, theta: Array) -> Array:
        return self.p.in_lanes(theta.ndim - 1, theta)

    def gradient(self, theta: Array) -> Array:
        return self.p.gradient(theta)

    def bind(self, instances: Instances) -> Self:
        return self._with(p=self.p.checked("regularizer", (), instances.first.features[0]))


def read(regularizer: Any) -> Regularizer | None:
    if regularizer is None or isinstance(regularizer, Regularizer):
        return regularizer
    if not callable(regularizer):
        raise ValueError(f"regularizer must be gtdjax.regularizers.Ridge(w) or a function of θ; got {regularizer!r}")
    return Custom(regularizer)

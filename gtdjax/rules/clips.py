"""The bounded functions h of the biased variants (3.47)-(3.51).

h acts on the trace where it is used. The trace's own recursion is not clipped.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import number
from gtdjax.core.parts import Number, Part
from gtdjax.problems.instances import Instances
from gtdjax.rules.functions import Function
from gtdjax.rules.lanes import norm, shrinkage

__all__ = ["Clip", "Componentwise", "Custom", "Rescale"]


class Clip(Part):
    """Base of the functions h."""

    def __call__(self, trace: Array) -> Array:
        raise TypeError(f"{type(self).__name__} must define __call__(trace)")

    def bind(self, instances: Instances) -> Self:
        return self


def _bound(value: Any) -> Number:
    return number("trace_clip", value, 0, np.inf, "(]")


class Rescale(Clip):
    """h(e) = e · min(1, K/‖e‖₂). A plain number K stands for this."""

    bound: Number

    def __post_init__(self) -> None:
        self._set(bound=_bound(self.bound))

    def __call__(self, trace: Array) -> Array:
        return trace * shrinkage(norm(trace), self.bound)


class Componentwise(Clip):
    """h(e) truncates each component to [−K, K]. With dependent features it may break (3.51)."""

    bound: Number

    def __post_init__(self) -> None:
        self._set(bound=_bound(self.bound))

    def __call__(self, trace: Array) -> Array:
        return jnp.clip(trace, -self.bound, self.bound)


class Custom(Clip):
    """A user's h: a JAX function of one trace (d,) that returns (d,). A plain function stands for this."""

    h: Any

    def __post_init__(self) -> None:
        self._set(h=Function.of("trace_clip", self.h))

    def __call__(self, trace: Array) -> Array:
        return self.h.in_lanes(trace.ndim - 1, trace).astype(trace.dtype)

    def bind(self, instances: Instances) -> Self:
        example = instances.first.features[0]
        return self._with(h=self.h.checked("trace_clip", example.shape, example))


def read(clip: Any) -> Any:
    if clip is None or isinstance(clip, Clip):
        return clip
    if callable(clip):
        return Custom(clip)
    bound = _bound(clip)
    return None if isinstance(bound, float) and bound == np.inf else bound


def as_clip(clip: Any) -> Clip:
    return clip if isinstance(clip, Clip) else Rescale(1.0)._with(bound=clip)

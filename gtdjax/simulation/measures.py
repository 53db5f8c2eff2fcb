"""Probes that read one iterate."""

import inspect
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from gtdjax.core.parts import Part, static
from gtdjax.engine.probes import Probe
from gtdjax.rules import hints
from gtdjax.rules.functions import Function
from gtdjax.rules.lanes import dot
from gtdjax.simulation.products import transform, triangular_squared_norm
from gtdjax.theory.solution import Solution


class Measure(Probe):
    """A function of the current state."""

    def __call__(self, state: Any) -> Array:
        raise TypeError(f"{type(self).__name__} must define __call__")

    def read(self, state: Any, total: Any, count: Array) -> Array:
        return self(state)


class Scalar(Measure):
    """A number in the state."""

    name: str = static()

    def __call__(self, state: Any) -> Array:
        return getattr(state, self.name)


class Vector(Scalar):
    """An iterate."""

    dims = ("feature",)


class Length(Measure):
    """A Euclidean length. A statistic works with its square where it can, since roots are slow."""

    def squared(self, state: Any) -> Array:
        raise TypeError(f"{type(self).__name__} must define squared")

    def __call__(self, state: Any) -> Array:
        return jnp.sqrt(self.squared(state))


class Squared(Measure):
    length: Length

    def __call__(self, state: Any) -> Array:
        return self.length.squared(state)


class Affine(Part):
    """θ ↦ M(θ, 1)."""

    matrix: Any
    offset: Any

    @classmethod
    def of(cls, augmented: xr.DataArray) -> "Affine":
        return cls(augmented.isel(feature=slice(-1)).transpose("feature", ...), augmented.isel(feature=-1))

    def __call__(self, theta: Array) -> Array:
        return transform(self.matrix, theta) + self.offset


class Error(Length):
    """‖M(θ, 1)‖ for an upper triangular M: the RMSPBE or the RMSVE."""

    residual: Affine

    def squared(self, state: Any) -> Array:
        return triangular_squared_norm(self.residual.matrix, self.residual.offset, state.theta)


class Objective(Measure):
    """J(θ) + p(θ)."""

    error: Error
    regularizer: Any

    def __call__(self, state: Any) -> Array:
        return self.error.squared(state) / 2 + (0 if self.regularizer is None else self.regularizer(state.theta))


class TrackingError(Length):
    """‖x − x_θ‖."""

    tracked: Affine

    def squared(self, state: Any) -> Array:
        gap = hints.once(state.x - self.tracked(state.theta))
        return dot(gap, gap)


class TraceNorm(Length):
    """‖e‖, unclipped."""

    def squared(self, state: Any) -> Array:
        return dot(state.traces.total, state.traces.total)


class Distance(Length):
    """The distance from θ to a limit set. ``null`` and ``slack`` are None where they play no part."""

    centre: Any
    null: Any
    slack: Any

    @classmethod
    def to(cls, solution: Solution) -> "Distance":
        if not solution.null.sizes["component"]:
            return cls(solution.theta, None, None)
        return cls(solution.theta, solution.null, solution.slack if np.isfinite(solution.slack).any() else None)

    def squared(self, state: Any) -> Array:
        return self.squared_from(state.theta)

    def squared_from(self, theta: Array) -> Array:
        gap = theta - self.centre
        if self.null is None:
            return dot(gap, gap)
        along = hints.once(transform(jnp.swapaxes(self.null, 0, 1), gap))
        across = gap - transform(self.null, along)
        beyond = 0 if self.slack is None else jnp.maximum(jnp.sqrt(dot(along, along)) - self.slack, 0)
        return dot(across, across) + beyond**2


class UserMeasure(Measure):
    """A user's function of one run, whose parameters name what it reads."""

    function: Function
    reads: tuple[str, ...] = static()

    @classmethod
    def of(cls, name: str, function: Any, example: Any) -> "UserMeasure":
        """``example`` is the state of one run."""
        wrapped = Function.of(f"record {name!r}", function)
        parameters = inspect.signature(function).parameters.values()
        reads = tuple(p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
        known = [field for field in ("theta", "x", "trace", "critic", "eta", "count") if hasattr(type(example), field)]
        if not reads or not set(reads) <= {*known, "state"}:
            if len(reads) > 1:
                raise ValueError(f"record {name!r} takes {', '.join(reads)}, but can read {', '.join(known)} or state")
            reads = ("theta",)
        checked = wrapped.checked(f"record {name!r}", None, example, call=lambda own, state: cls(own, reads)(state))
        return cls(checked, reads)

    def __call__(self, state: Any) -> Array:
        arguments = (state if field == "state" else getattr(state, field) for field in self.reads)
        return jnp.asarray(self.function.in_lanes(state.count.ndim, *arguments))

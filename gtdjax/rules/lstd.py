"""Least-squares TD."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gtdjax.core.parts import Number, static
from gtdjax.rules import hints
from gtdjax.rules.algorithm import Evaluator
from gtdjax.rules.gtd import TD
from gtdjax.rules.lanes import per_run, unbatched
from gtdjax.rules.regularizers import Ridge
from gtdjax.rules.traces import Emphasis, Sample, Traces, TraceState


def _solve(A: Array, b: Array, ridge: Array) -> Array:
    # Rounding in the sums must not pass for rank when the features are dependent.
    return jnp.linalg.pinv(ridge * jnp.eye(len(b), dtype=b.dtype) - A, rtol=float(jnp.finfo(b.dtype).eps) ** 0.7) @ b


class LSTDState(NamedTuple):
    """The sums n·A and n·b after n = ``count`` steps. θ is solved for only when it is read."""

    A: Array
    b: Array
    ridge: Array
    traces: TraceState
    count: Array  # type: ignore[assignment]

    @property
    def theta(self) -> Array:
        return per_run(unbatched(_solve), self.count.ndim, self.A, self.b, self.ridge * self.count.astype(self.b.dtype))

    @property
    def x(self) -> Array:
        return jnp.zeros_like(self.b)

    @property
    def trace(self) -> Array:
        return self.traces.total

    @property
    def theta_projections(self) -> Array:
        return jnp.zeros_like(self.count)

    @property
    def x_projections(self) -> Array:
        return self.theta_projections


class LSTD(Evaluator):
    """LSTD(λ): θ = (wI − A)⁺b, from the running means A of ρe(γφ′ − φ)ᵀ and b of ρeR.

    Args:
        lam, trace_clip: as for ``GTDb``.
        regularizer: ``Ridge(w)``, or None for w = 0.
        emphatic: whether to use the trace of ``ETD``, with its ``decay``.
    """

    matrices = 1
    mean_directions = TD.mean_directions

    _: dataclasses.KW_ONLY
    emphatic: bool = static(default=False)
    decay: Number = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(emphatic=bool(self.emphatic), decay=Emphasis(self.decay).decay)
        if self.decay is not None and not self.emphatic:
            raise ValueError("decay applies to the emphatic form only; pass emphatic=True")
        if not isinstance(self.regularizer, Ridge | None):
            raise ValueError("regularizer for LSTD must be Ridge(w), since θ comes from a linear solve")

    @property
    def traces(self) -> Traces:
        return Traces(self.lam, self.trace_clip, Emphasis()._with(decay=self.decay) if self.emphatic else None)

    def stepsizes(self, count: Array, dtype: Any = float) -> dict[str, Array]:
        return {"LSTD's weight 1/n": 1 / jnp.asarray(count + 1, dtype)}

    def iterates(self, state: LSTDState) -> tuple[Array, ...]:
        return state.A, state.b

    def start(self, features: Array, traces: TraceState, count: Array) -> LSTDState:
        ridge = jnp.zeros_like(count, features.dtype) + (0 if self.regularizer is None else self.regularizer.weight)
        return LSTDState(jnp.zeros_like(features[:, None] * features), jnp.zeros_like(features), ridge, traces, count)

    def update(self, state: LSTDState, z: Sample) -> LSTDState:
        weighted, difference = hints.once((z.rho * z.e, z.gamma * z.next_phi - z.phi))
        return state._replace(A=state.A + weighted[:, None] * difference, b=state.b + weighted * z.reward)

"""True-online GTD(λ)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from gtdjax.core.checks import bound, number, per_feature
from gtdjax.core.parts import Number, checked, claim
from gtdjax.rules import lambdas, regularizers, stepsizes
from gtdjax.rules.description import Directions, Stepping
from gtdjax.rules.evaluator import Evaluator
from gtdjax.rules.gtd import GTDb
from gtdjax.rules.iterates import Iterate, Iterates, State
from gtdjax.rules.linear import read_x_update, with_x
from gtdjax.rules.shapes import Index, Scalar, Vector
from gtdjax.rules.stepsizes import Stepsize
from gtdjax.rules.traces import Sample, Traces, TraceState


class DutchTraces(NamedTuple):
    """c·u and c·w, the traces already decayed, and the φᵀθ₋ that was taken in the last step."""

    u: Vector
    w: Vector
    old_value: Scalar


class TrueOnlineGTD(Evaluator):
    """True-online GTD(λ) (van Hasselt, Mahmood and Sutton 2014). With c = γλρ₋ and two dutch traces,

        u = c·u + α(1 − ρc φᵀu)φ        Δθ = δu + ρ(u − αφ)(θ − θ₋)ᵀφ − αρ(1 − λ′)γ(eᵀx)φ′
        w = c·w + β(1 − c φᵀw)φ         Δx = δw − β(φᵀx)φ

    Its mean tends to that of ``GTDb`` as the stepsizes shrink, and its arguments mean what they do there. The traces
    contain the stepsizes, so it has no clip, mirror or optimiser.
    """

    alpha: Stepsize = checked(stepsizes.read)
    beta: Stepsize | None = checked(stepsizes.read, default=None)
    _: dataclasses.KW_ONLY
    lam: Number | lambdas.Rule = checked(lambdas.read, default=0.0)
    regularizer: regularizers.Regularizer | Callable[..., Number] | None = checked(regularizers.read, default=None)
    theta_radius: Number | None = checked(bound, default=None)
    theta0: Vector | None = checked(per_feature, default=None)
    eta: Number | None = checked(number, default=None)
    x_radius: Number | None = checked(bound, default=None)
    x0: Vector | None = checked(per_feature, default=None)
    x_update: str = checked(read_x_update, default="paper")

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.iterates
        if self.traces.is_composite:
            raise ValueError("lam for TrueOnlineGTD cannot be composite")

    @property
    def traces(self) -> Traces:
        return Traces(self.lam)

    @property
    def iterates(self) -> Iterates:
        theta = Iterate("theta", self.theta0, self.theta_radius)
        alone = Iterates(theta, self.alpha, self.regularizer)  # type: ignore[arg-type]
        return with_x(self, alone, self.beta, self.eta, self.x_radius, self.x0)

    def start(self, features: Vector, traces: TraceState, count: Index) -> State:
        state = self.iterates.start(features, traces, count, None)
        zero = jnp.zeros_like(state.theta)
        return state._replace(memory=DutchTraces(zero, zero, features @ state.theta))

    def update(self, state: State, z: Sample) -> State:
        assert z.lam is not None
        alpha, beta = self.stepsizes(state.count, z.phi.dtype).values()
        u, w, old_value = state.memory
        into_u = alpha * (1 - z.rho * (z.phi @ u))
        into_w = beta * (1 - z.phi @ w)
        value = z.phi @ state.theta
        next_value = z.next_phi @ state.theta
        delta = z.rho * (z.reward + z.gamma * next_value - value)
        shift = z.rho * (value - old_value)
        theta_terms = [
            (delta + shift, u),
            ((delta + shift) * into_u - alpha * shift, z.phi),
            (-alpha * z.rho * z.gamma * (z.cut_e @ state.x), z.next_phi),
            *self.iterates.penalty(state.theta, alpha),
        ]
        weight = z.rho if self.x_update == "weighted" else 1
        x_terms = [(delta, w), (delta * into_w - beta * weight * (z.phi @ state.x), z.phi)]
        decay = z.gamma * z.lam * z.rho
        memory = DutchTraces(decay * (u + into_u * z.phi), decay * (w + into_w * z.phi), next_value)
        return self.iterates.shift(state, (1, theta_terms), (1, x_terms))._replace(memory=memory)

    @claim
    def follows(self) -> tuple[Directions, Stepping]:
        return GTDb(0.0, 0.0, x_update=self.x_update), "to first order"

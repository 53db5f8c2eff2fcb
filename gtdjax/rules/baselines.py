"""The algorithms that gradient TD is usually compared with. In the formulas, δ includes ρ, as in (2.11)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import number
from gtdjax.core.parts import Number
from gtdjax.rules import hints
from gtdjax.rules.algorithm import MeanField
from gtdjax.rules.gtd import TD, GTDa, GTDb
from gtdjax.rules.lanes import dot
from gtdjax.rules.linear import Direction, GradientTD, State
from gtdjax.rules.traces import Emphasis, Sample, Traces, TraceState


class GTD2(GTDa):
    """GTD2(λ) as Ghiassian and Sutton define it: Δθ = α((φᵀx)φ − ρ(1 − λ′)γ(eᵀx)φ′), with x as in (3.2).

    It equals ``GTDa`` in the mean only.
    """

    def theta_direction(self, z: Sample, state: State) -> Direction:
        return [(dot(z.phi, state.x), z.phi), (-z.rho * z.gamma * dot(z.cut_e, state.x), z.next_phi)]

    def mean_directions(self, m: MeanField, residual: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (m.C - m.D.T) @ x, residual - m.C @ x


class ProximalGTD2(GTD2):
    """Mirror-prox GTD2(λ): one ``GTD2`` step to a midpoint, whose directions are then applied from the start."""

    def update(self, state: State, z: Sample) -> State:
        midpoint = self.move(state, z, at=state)
        theta, x = hints.once((midpoint.theta, midpoint.x))
        return self.move(state, z, at=state._replace(theta=theta, x=x))


class TDRC(GTDb):
    """TD with regularised corrections: ``GTDb`` with Δx = β(eδ − (φᵀx)φ − κx). By default β = α."""

    kappa: Number = dataclasses.field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.beta is None and self.eta is None:
            self._set(eta=1.0)
        super().__post_init__()
        self._set(kappa=number("kappa", self.kappa))

    def x_direction(self, z: Sample, state: State) -> Direction:
        return [*super().x_direction(z, state), (-self.kappa, state.x)]

    def mean_directions(self, m: MeanField, residual: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return residual - m.D.T @ x, residual - m.C @ x - self.kappa * x


class HTD(GradientTD):
    """Hybrid TD(λ), which is TD(λ) on-policy. With the behaviour's trace e_b = γλe_b + φ,

        Δθ = α(eδ + (φ − γφ′)(ρe − e_b)ᵀx)
        Δx = β(eδ − (φ − γφ′)e_bᵀx)

    λ must depend on the transition alone.
    """

    uses_behavior_trace = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.traces.is_composite or not self.traces.edge_only:
            raise ValueError("lam for HTD must depend on the transition alone, since its two traces share one λ")
        if self.x_update != "paper":
            raise ValueError("x_update does not apply to HTD, whose x-update has no term φφᵀx")

    def start(self, features: Array, traces: TraceState, count: Array) -> State:
        return super().start(features, traces, count)._replace(extra=features)

    def theta_direction(self, z: Sample, state: State) -> Direction:
        return [(z.delta(state.theta), z.e), (dot(z.rho * z.e - state.extra, state.x), z.phi - z.gamma * z.next_phi)]

    def x_direction(self, z: Sample, state: State) -> Direction:
        return [(z.delta(state.theta), z.e), (-dot(state.extra, state.x), z.phi - z.gamma * z.next_phi)]

    def update(self, state: State, z: Sample) -> State:
        return super().update(state, z)._replace(extra=z.gamma * z.lam * state.extra + z.next_phi)

    def mean_directions(self, m: MeanField, residual: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert m.behavior_A is not None
        return residual + (m.behavior_A - m.A).T @ x, residual + m.behavior_A.T @ x


class ETD(TD):
    """Emphatic TD(λ): Δθ = α eδ, with F = γρ₋F + i, M = λi + (1 − λ)F and e = γλρ₋e + Mφ.

    i is the problem's interest. ``decay`` replaces γ in F within an episode, as in ETD(λ, β).
    """

    decay: Number = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(decay=Emphasis(self.decay).decay)

    @property
    def traces(self) -> Traces:
        return Traces(self.lam, self.trace_clip, Emphasis()._with(decay=self.decay))


class GTD0(GradientTD):
    """The first GTD (Sutton, Szepesvári and Maei 2008), which minimises ‖Aθ + b‖².

    Δθ = α ρ(φ − γφ′)eᵀx and Δx = β(eδ − x). It was defined for λ = 0, where e = φ.
    """

    solves_minimax = True
    theta_direction = GTDa.theta_direction

    def x_direction(self, z: Sample, state: State) -> Direction:
        return [(z.delta(state.theta), z.e), (-z.rho if self.x_update == "weighted" else -1.0, state.x)]

    def mean_directions(self, m: MeanField, residual: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return -m.A.T @ x, residual - x


class TrueOnlineGTD(GTDb):
    """True-online GTD(λ) (van Hasselt, Mahmood and Sutton 2014). With c = γλρ₋ and two dutch traces,

        u = c·u + α(1 − ρc φᵀu)φ        Δθ = δu + ρ(u − αφ)(θ − θ₋)ᵀφ − αρ(1 − λ′)γ(eᵀx)φ′
        w = c·w + β(1 − c φᵀw)φ         Δx = δw − β(φᵀx)φ

    Its mean tends to that of ``GTDb`` as the stepsizes shrink.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("trace_clip", "mirror", "optimizer"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to TrueOnlineGTD, whose traces contain the stepsizes")
        if self.traces.is_composite:
            raise ValueError("lam for TrueOnlineGTD cannot be composite")

    def start(self, features: Array, traces: TraceState, count: Array) -> State:
        state, zero = super().start(features, traces, count), jnp.zeros_like(features)
        return state._replace(extra=(zero, zero, jnp.sum(features * state.theta, 0)))

    def update(self, state: State, z: Sample) -> State:
        alpha, beta = self.stepsizes(state.count, z.phi.dtype).values()
        # The traces arrive already decayed by c, and φᵀθ₋ was taken in the last step.
        u, w, old_value = state.extra
        into_u, into_w = hints.once((alpha * (1 - z.rho * dot(z.phi, u)), beta * (1 - dot(z.phi, w))))
        value, next_value = hints.once((dot(z.phi, state.theta), dot(z.next_phi, state.theta)))
        delta, shift = z.rho * (z.reward + z.gamma * next_value - value), z.rho * (value - old_value)
        theta_terms: Direction = [
            (delta + shift, u),
            ((delta + shift) * into_u - alpha * shift, z.phi),
            (-alpha * z.rho * z.gamma * dot(z.cut_e, state.x), z.next_phi),
            *self.penalty(state.theta, alpha),
        ]
        weight: Any = z.rho if self.x_update == "weighted" else 1
        x_terms: Direction = [(delta, w), (delta * into_w - beta * weight * dot(z.phi, state.x), z.phi)]
        decay = z.gamma * z.lam * z.rho
        extra = (decay * (u + into_u * z.phi), decay * (w + into_w * z.phi), next_value)
        return self.apply(state, [theta_terms, x_terms], (1, 1))._replace(extra=extra)

"""The algorithms that gradient TD is usually compared with. In the formulas, δ includes ρ, as in (2.11)."""

import dataclasses

from gtdjax.core.checks import bound, number, per_feature, unit
from gtdjax.core.parts import Number, checked, claim
from gtdjax.rules import stepsizes
from gtdjax.rules.description import Directions, Stepping
from gtdjax.rules.gtd import TD, GTDa, GTDb
from gtdjax.rules.iterates import Iterates, State
from gtdjax.rules.linear import Direction, GradientTD, LinearAlgorithm, with_x
from gtdjax.rules.shapes import Vector
from gtdjax.rules.stepsizes import Stepsize
from gtdjax.rules.traces import Emphasis, Sample, Traces


class GTD2(GradientTD):
    """GTD2(λ) as Ghiassian and Sutton define it: Δθ = α((φᵀx)φ − ρ(1 − λ′)γ(eᵀx)φ′), with x as in (3.2).

    It equals ``GTDa`` in the mean only.
    """

    def theta_direction(self, z: Sample, state: State) -> Direction:
        return [(z.phi @ state.x, z.phi), (-z.rho * z.gamma * (z.cut_e @ state.x), z.next_phi)]


class ProximalGTD2(GTD2):
    """Mirror-prox GTD2(λ): one ``GTD2`` step to a midpoint, whose directions are then applied from the start."""

    def update(self, state: State, z: Sample) -> State:
        midpoint = self.move(state, z, at=state)
        moved = self.move(state, z, at=state._replace(theta=midpoint.theta, x=midpoint.x))
        return moved._replace(memory=self._next_memory(z, state))

    @claim
    def follows(self) -> tuple[Directions, Stepping]:
        return self, "to first order"


class TDRC(GTDb):
    """TD with regularised corrections: ``GTDb`` with Δx = β(eδ − (φᵀx)φ − κx). By default β = α."""

    kappa: Number = checked(number, default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.beta is None and self.eta is None:
            self._set(eta=1.0)
        super().__post_init__()

    def x_direction(self, z: Sample, state: State) -> Direction:
        return [*super().x_direction(z, state), (-self.kappa, state.x)]


class HTD(LinearAlgorithm):
    """Hybrid TD(λ), which is TD(λ) on-policy. With the behaviour's trace e_b = γλe_b + φ,

        Δθ = α(eδ + (φ − γφ′)(ρe − e_b)ᵀx)
        Δx = β(eδ − (φ − γφ′)e_bᵀx)

    λ must depend on the transition alone. ``GradientTD`` describes the arguments of x.
    """

    beta: Stepsize | None = checked(stepsizes.read, default=None)
    _: dataclasses.KW_ONLY
    eta: Number | None = checked(number, default=None)
    x_radius: Number | None = checked(bound, default=None)
    x0: Vector | None = checked(per_feature, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.iterates
        if self.traces.is_composite or not self.traces.edge_only:
            raise ValueError("lam for HTD must depend on the transition alone, since its two traces share one λ")

    @property
    def traces(self) -> Traces:
        return Traces(self.lam, self.trace_clip, behavior=True)

    @property
    def iterates(self) -> Iterates:
        return with_x(self, super().iterates, self.beta, self.eta, self.x_radius, self.x0)

    def theta_direction(self, z: Sample, state: State) -> Direction:
        assert z.behavior_e is not None
        correction = (z.rho * z.e - z.behavior_e) @ state.x
        return [(z.delta(state.theta), z.e), (correction, z.phi - z.gamma * z.next_phi)]

    def x_direction(self, z: Sample, state: State) -> Direction:
        assert z.behavior_e is not None
        return [(z.delta(state.theta), z.e), (-(z.behavior_e @ state.x), z.phi - z.gamma * z.next_phi)]


class ETD(TD):
    """Emphatic TD(λ): Δθ = α eδ, with F = γρ₋F + i, M = λi + (1 − λ)F and e = γλρ₋e + Mφ.

    i is the problem's interest. ``decay`` replaces γ in F within an episode, as in ETD(λ, β).
    """

    decay: Number | None = checked(unit, default=None, kw_only=True)

    @property
    def traces(self) -> Traces:
        return Traces(self.lam, self.trace_clip, Emphasis(self.decay))


class GTD0(GTDa):
    """The first GTD (Sutton, Szepesvári and Maei 2008), which minimises ‖Aθ + b‖².

    Δθ = α ρ(φ − γφ′)eᵀx and Δx = β(eδ − x). It was defined for λ = 0, where e = φ.
    """

    def x_direction(self, z: Sample, state: State) -> Direction:
        weight = z.rho if self.x_update == "weighted" else 1.0
        return [(z.delta(state.theta), z.e), (-weight, state.x)]

"""Eligibility traces: (2.12), the composite scheme (3.65)-(3.66), and their emphatic form."""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gtdjax.core.checks import number
from gtdjax.core.parts import Number, Part
from gtdjax.rules import clips, hints, lambdas
from gtdjax.rules.lanes import dot, lookup
from gtdjax.rules.transition import Transition


class TraceState(NamedTuple):
    """One trace and one memory for each λ rule, and the follow-on trace F if there is emphasis."""

    parts: tuple[Array, ...]
    memories: tuple[Any, ...]
    followon: Any

    @property
    def total(self) -> Array:
        return _sum(self.parts)


class Sample(NamedTuple):
    """Everything in an update at time n that does not depend on the iterates.

    ``e`` is eₙ, or h(eₙ) in a biased variant. ``cut_e`` is (1 − λₙ₊₁)e, summed over the parts of a composite
    trace as in (3.80). ``lam`` is λₙ₊₁, or None for a composite trace.
    """

    phi: Array
    next_phi: Array
    reward: Array
    gamma: Array
    rho: Array
    lam: Any
    e: Array
    cut_e: Array

    def delta(self, theta: Array) -> Array:
        """δₙ(v_θ) = ρₙ(Rₙ₊₁ + γₙ₊₁φ(Sₙ₊₁)ᵀθ − φ(Sₙ)ᵀθ), equation (2.11)."""
        return self.rho * (self.reward + dot(self.gamma * self.next_phi - self.phi, theta))


class Emphasis(Part):
    """F = γρ₋F + i and M = λi + (1 − λ)F. ``decay`` replaces γ in F, except at the end of an episode."""

    decay: Number = None

    def __post_init__(self) -> None:
        self._set(decay=None if self.decay is None else number("decay", self.decay, 0, 1, "[]"))

    def discount(self, gamma: Any) -> Any:
        return gamma if self.decay is None else self.decay * (gamma > 0)


class Traces(Part):
    """The settings of the state-trace process."""

    lam: Any
    clip: Any = None
    emphasis: Emphasis | None = None

    @property
    def rules(self) -> tuple[lambdas.Rule, ...]:
        return tuple(map(lambdas.as_rule, self.lam.rules if self.is_composite else [self.lam]))

    @property
    def is_composite(self) -> bool:
        return isinstance(self.lam, lambdas.Composite)

    @property
    def edge_only(self) -> bool:
        return all(rule.edge_only for rule in self.rules)

    def memberships(self, state: Any) -> list[Any]:
        """For each part of the trace, whether ``state`` feeds it."""
        if not self.is_composite:
            return [True]
        group = lookup(self.lam.groups, state)
        return [group == index for index in range(len(self.rules))]

    def init(self, features: Array, state: Array, interest: Any) -> TraceState:
        """e₀ = φ(S₀), weighted by the interest under emphasis."""
        followon = None if self.emphasis is None else jnp.zeros_like(features[0]) + interest
        first = features if followon is None else followon * features
        parts = tuple(jnp.where(member, first, 0) for member in self.memberships(state))
        return TraceState(parts, tuple(rule.init(state) for rule in self.rules), followon)

    def step(self, state: TraceState, transition: Transition) -> tuple[TraceState, Sample]:
        """The traces at time n + 1, and the sample for the update at time n."""
        phi, next_phi, reward, gamma, rho = transition[:5]
        memories = tuple(rule.remember(y, transition) for rule, y in zip(self.rules, state.memories, strict=True))
        lams = [rule(transition, e, y) for rule, e, y in zip(self.rules, state.parts, memories, strict=True)]
        lams = hints.once([jnp.asarray(lam, phi.dtype) for lam in lams])

        followon, arrivals = None, [next_phi] * len(lams)
        if self.emphasis is not None:
            followon = self.emphasis.discount(gamma) * rho * state.followon + transition.next_interest
            arrivals = [(lam * transition.next_interest + (1 - lam) * followon) * next_phi for lam in lams]
        members = self.memberships(transition.required("next_state", self.lam) if self.is_composite else None)
        parts = tuple(
            lam * gamma * rho * e + jnp.where(member, arrival, 0)  # (2.12), (3.65)
            for lam, e, member, arrival in zip(lams, state.parts, members, arrivals, strict=True)
        )

        used = state.parts if self.clip is None else hints.once(tuple(map(clips.as_clip(self.clip), state.parts)))
        e, cut_e = _sum(used), _sum([(1 - lam) * part for lam, part in zip(lams, used, strict=True)])
        sample = Sample(phi, next_phi, reward, gamma, rho, None if self.is_composite else lams[0], e, cut_e)
        return TraceState(parts, memories, followon), sample


def _sum(arrays: Any) -> Array:
    return functools.reduce(operator.add, arrays)

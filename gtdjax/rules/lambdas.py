"""Ways to set λ (Sections 2.1.3 and 3.4).

A rule gives λₙ₊₁ for the step from Sₙ to Sₙ₊₁, whose ratio is ρ, probabilities π and μ and discount γ.
e is the trace eₙ before that step.
"""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import number, real_array, require, vector
from gtdjax.core.parts import Number, Part, static
from gtdjax.problems.instances import Instances
from gtdjax.problems.problem import Problem
from gtdjax.rules.functions import Function
from gtdjax.rules.lanes import lookup, norm, shrinkage, with_lanes
from gtdjax.rules.transition import Transition

__all__ = [
    "ABTD",
    "ByState",
    "Composite",
    "Constant",
    "History",
    "Retrace",
    "Rule",
    "Scaled",
    "TreeBackup",
    "TruncatedRetrace",
]


class Rule(Part):
    """Base of λ rules. A subclass defines ``__call__``, and ``init`` and ``remember`` if it has a memory."""

    edge_only: ClassVar[bool] = False
    """True if λ depends on the transition alone, so that the theory has a closed form."""

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        """λₙ₊₁, given the trace eₙ and the memory yₙ₊₁."""
        raise TypeError(f"{type(self).__name__} must define __call__(transition, trace, memory)")

    @property
    def trace_bound(self) -> Any:
        """For a rule that reads the trace, a known bound on ‖γρλe‖ (Condition 2.3)."""
        return None

    def init(self, state: Array) -> Any:
        """The memory y₀ in the first state."""
        return None

    def remember(self, memory: Any, transition: Transition) -> Any:
        """The memory yₙ₊₁ after a step."""
        return memory

    def bind(self, instances: Instances) -> Self:
        """The rule, checked against a problem and completed from it."""
        return self


def _unit(name: str, value: Any) -> Number:
    return number(name, value, 0, 1, "[]")


def read(lam: Any, name: str = "lam") -> Any:
    """A rule as it is, or a checked constant."""
    if callable(lam) and not isinstance(lam, Rule):
        raise ValueError(f"{name} must be a number or a rule; wrap a function in gtdjax.lambdas.History")
    return lam if isinstance(lam, Rule | Composite) else _unit(name, lam)


def as_rule(lam: Any) -> Rule:
    return lam if isinstance(lam, Rule) else Constant(0.0)._with(lam=lam)


class Constant(Rule):
    """λ = ``lam``. A plain number stands for this rule."""

    edge_only = True
    lam: Number

    def __post_init__(self) -> None:
        self._set(lam=_unit("lam", self.lam))

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        return self.lam


class ByState(Rule):
    """λₙ = ``values[Sₙ]``. An entry may be an axis."""

    edge_only = True
    values: Any

    def __post_init__(self) -> None:
        self._set(values=vector("lam", self.values, "state", 0, 1, "[]"))

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        return lookup(self.values, transition.required("next_state", self))

    def bind(self, instances: Instances) -> Self:
        if len(self.values) != instances.first.n_states:
            raise ValueError(f"lam has {len(self.values)} values, but there are {instances.first.n_states} states")
        return self


class Scaled(Rule):
    """λ = ``lam`` · min(1, ``bound`` / (γρ‖e‖₂)), which keeps the part of the trace carried over within the bound."""

    bound: Number
    lam: Number = 1.0

    def __post_init__(self) -> None:
        self._set(bound=number("bound", self.bound, 0, np.inf, "[]"), lam=_unit("lam", self.lam))

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        return self.lam * shrinkage(transition.discount * transition.rho * norm(trace), self.bound)

    @property
    def trace_bound(self) -> Any:
        return self.bound


def _truncation(rho: Array, bound: Any) -> Array:
    return jnp.where(rho > 0, shrinkage(rho, bound), 0)


class Retrace(Rule):
    """λ = ``lam`` · min(1, ρ)/ρ, and 0 where ρ = 0. This is also V-trace's trace."""

    edge_only = True
    lam: Number = 1.0

    def __post_init__(self) -> None:
        self._set(lam=_unit("lam", self.lam))

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        return self.lam * _truncation(transition.rho, 1.0)


class TruncatedRetrace(Rule):
    """λ = ``lam`` · (min(K, ρ)/ρ) · min(1, ``bound`` / (γ min(K, ρ) ‖e‖₂)), with K = ``rho_bound``."""

    rho_bound: Number
    bound: Number
    lam: Number = 1.0

    def __post_init__(self) -> None:
        self._set(
            rho_bound=number("rho_bound", self.rho_bound, 0, np.inf, "(]"),
            bound=number("bound", self.bound, 0, np.inf, "[]"),
            lam=_unit("lam", self.lam),
        )

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        carried = transition.discount * jnp.minimum(self.rho_bound, transition.rho) * norm(trace)
        return self.lam * _truncation(transition.rho, self.rho_bound) * shrinkage(carried, self.bound)

    @property
    def trace_bound(self) -> Any:
        return self.bound


class TreeBackup(Rule):
    """λ = ``lam`` · μ, so that the trace decays by γ · lam · π."""

    edge_only = True
    lam: Number = 1.0

    def __post_init__(self) -> None:
        self._set(lam=_unit("lam", self.lam))

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        return self.lam * transition.required("behavior", self)


class ABTD(Rule):
    """λ = μ · min(ξ, 1/max(π, μ)), with ξ = 2ζξ₀ + max(0, 2ζ − 1)(ξmax − 2ξ₀).

    ξ₀ = ``xi_min`` and ξmax = ``xi_max`` default to the least and greatest 1/max(π, μ) in the problem.
    """

    edge_only = True
    zeta: Number
    xi_min: Number = None
    xi_max: Number = None

    def __post_init__(self) -> None:
        self._set(zeta=_unit("zeta", self.zeta))
        if (self.xi_min is None) != (self.xi_max is None):
            raise ValueError("give both xi_min and xi_max, or neither")
        if self.xi_min is not None:
            self._set(xi_min=number("xi_min", self.xi_min), xi_max=number("xi_max", self.xi_max))

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        if self.xi_min is None:
            raise ValueError("ABTD needs xi_min and xi_max: give them, or call algorithm.bind(problem)")
        mu, pi = transition.required("behavior", self), transition.required("target", self)
        xi = 2 * self.zeta * self.xi_min + jnp.maximum(0, 2 * self.zeta - 1) * (self.xi_max - 2 * self.xi_min)
        return mu * jnp.minimum(xi, 1 / jnp.maximum(pi, mu))

    def bind(self, instances: Instances) -> Self:
        def caps(problem: Problem) -> np.ndarray:
            edges = problem.edges
            return 1 / np.maximum(edges.target, edges.behavior)[problem.visited[edges.state]]

        if self.xi_min is not None:
            return self
        return self._with(
            xi_min=instances.each(lambda problem: caps(problem).min()),
            xi_max=instances.each(lambda problem: caps(problem).max()),
        )


class History(Rule):
    """A user's rule (2.16): yₙ = ``memory(yₙ₋₁, Sₙ)`` and λₙ = ``rule(yₙ, eₙ₋₁)``, JAX functions of one run.

    The memory is an integer or a vector of integers, and y₀ = ``memory(initial, S₀)``. Without ``memory``, y is
    the state. A λ outside [0, 1] that shows up only during a run makes it diverge.

    >>> rule = History(lambda y, e: jnp.where(y == 0, 0.0, 0.9), memory=lambda y, s: (y + 1) % 3)
    """

    rule: Any
    memory: Any = None
    initial: Any = static(default=0)

    def __post_init__(self) -> None:
        initial = real_array("initial", self.initial)
        require("initial", initial, (initial.ndim <= 1) & (initial == initial.round()), "an integer or a list of them")
        self._set(
            rule=Function.of("rule", self.rule),
            memory=None if self.memory is None else Function.of("memory", self.memory),
            initial=tuple(initial.astype(int).tolist()) if initial.ndim else int(initial),
        )

    def _next(self, memory: Array, state: Array) -> Array:
        following = state if self.memory is None else self.memory.in_lanes(jnp.ndim(state), memory, state)
        return jnp.asarray(following, jnp.int32)

    def init(self, state: Array) -> Array:
        initial = jnp.asarray(self.initial, jnp.int32)
        return self._next(with_lanes(initial, initial.ndim + jnp.ndim(state)), state)

    def remember(self, memory: Array, transition: Transition) -> Array:
        return self._next(memory, transition.required("next_state", self))

    def __call__(self, transition: Transition, trace: Array, memory: Any) -> Any:
        lam = jnp.asarray(self.rule.in_lanes(trace.ndim - 1, memory, trace), trace.dtype)
        return jnp.where((lam >= 0) & (lam <= 1), lam, jnp.nan)

    def bind(self, instances: Instances) -> Self:
        problem, initial, state = instances.first, np.array(self.initial, np.int32), np.int32(0)
        memory = self.memory and self.memory.checked("memory", initial.shape, initial, state)
        example = initial if memory else state
        bound = self._with(memory=memory, rule=self.rule.checked("rule", (), example, problem.features[0]))
        first = bound._with(rule=bound.rule.first_cell(), memory=memory and memory.first_cell())
        states = np.flatnonzero(problem.visited)[:1000]
        with jax.enable_x64():
            memories = first.init(jnp.asarray(states, jnp.int32))
            values = np.asarray(first.rule.in_lanes(1, memories, jnp.asarray(problem.features[states].T)))
        if (bad := ~((values >= 0) & (values <= 1))).any():
            raise ValueError(f"rule must give a λ in [0, 1], but gives {values[bad][0]} in state {states[bad][0]}")
        return bound


class Composite(Part):
    """Concurrent traces (3.65)-(3.67): state s feeds only the trace of ``rules[groups[s]]``, and e is their sum.

    >>> Composite([0, 0, 1], [0.0, Scaled(5)])
    Composite(groups=[0, 0, 1], rules=(0.0, Scaled(bound=5.0)))
    """

    groups: Any
    rules: Any

    def __post_init__(self) -> None:
        if not isinstance(self.rules, list | tuple) or any(isinstance(rule, Composite) for rule in self.rules):
            raise ValueError("rules must be a list of numbers and λ rules that are not composite themselves")
        groups, count = real_array("groups", self.groups), len(self.rules)
        if groups.ndim != 1:
            raise ValueError(f"groups must hold the index of each state's rule, but has shape {groups.shape}")
        require("groups", groups, np.isin(groups, range(count)), f"an index into the {count} rules, for each state")
        if unused := set(range(count)) - set(groups):
            raise ValueError(f"groups does not partition the states among the rules: no state has rule {min(unused)}")
        rules = tuple(read(rule, f"rules[{index}]") for index, rule in enumerate(self.rules))
        self._set(groups=groups.astype(np.int32), rules=rules)

    def bind(self, instances: Instances) -> Self:
        if len(self.groups) != (states := instances.first.n_states):
            raise ValueError(f"groups has {len(self.groups)} entries, so it does not partition the {states} states")
        return self._with(rules=tuple(rule.bind(instances) if isinstance(rule, Rule) else rule for rule in self.rules))

"""The stochastic approximation step that the linear TD algorithms share.

An algorithm gives its directions. This module adds the regulariser, takes the step and applies the constraints.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import number, one_of, vector
from gtdjax.core.parts import Number, static
from gtdjax.core.sweeps import swept_leaves
from gtdjax.problems.instances import Instances
from gtdjax.rules import hints, mirrors, optimizers, stepsizes
from gtdjax.rules.algorithm import Aim, Evaluator
from gtdjax.rules.lanes import dot, with_lanes
from gtdjax.rules.projections import onto_ball, read_radius
from gtdjax.rules.traces import Sample, TraceState

Direction = list[tuple[Any, Array]]
"""A sum of terms, each a (number, vector) pair. The stepsize then multiplies the numbers, not the vectors."""


class State(NamedTuple):
    """One run at time n = ``count``.

    ``dual`` is θ* under a mirror. The ``projections`` count the steps in which each constraint has acted.
    ``extra`` is an algorithm's own.
    """

    theta: Array
    x: Array
    traces: TraceState
    count: Array  # type: ignore[assignment]
    dual: Any
    theta_projections: Array
    x_projections: Array
    optimizer_states: Any
    extra: Any = None

    @property
    def trace(self) -> Array:
        """eₙ, unclipped."""
        return self.traces.total


class LinearAlgorithm(Evaluator):
    """Base of algorithms θₙ₊₁ = Π(θₙ + αₙ(direction − ∇p(θₙ))). A subclass defines ``theta_direction``.

    Every number may be an axis.

    Args:
        alpha: the stepsize of θ: a number, a ``gtdjax.stepsizes.Power`` or an optax schedule.
        lam: a constant λ, or a rule from ``gtdjax.lambdas``.
        theta_radius: the radius of the ball B_θ, or None.
        trace_clip: K to use the trace scaled down to norm K, a function from ``gtdjax.clips``, or a user's h.
        regularizer: p, from ``gtdjax.regularizers``, or a JAX function of θ.
        mirror: a map from ``gtdjax.mirrors``, for mirror descent.
        theta0: (d,) the first θ. The default is the problem's, or else zero.
        optimizer: a function from a learning rate to an optax optimiser, such as ``optax.adam``.
    """

    alpha: Any
    _: dataclasses.KW_ONLY
    theta_radius: Number = None
    mirror: Any = None
    theta0: Any = None
    optimizer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            alpha=stepsizes.read("alpha", self.alpha),
            theta_radius=read_radius("theta_radius", self.theta_radius),
            mirror=mirrors.read(self.mirror),
            theta0=None if self.theta0 is None else vector("theta0", self.theta0, "feature"),
            optimizer=optimizers.read(self.optimizer),
        )
        if self.mirror is not None and self.theta_radius is not None:
            raise ValueError("mirror and theta_radius exclude each other: a mirror is constrained by its level")

    def _bind(self, instances: Instances) -> Self:
        size, theta0 = instances.first.n_features, self.theta0
        if theta0 is None and any(problem.theta0 is not None for problem in instances.problems):
            theta0 = instances.each(lambda p: np.zeros(size) if p.theta0 is None else p.theta0, "feature")
        _check_length("theta0", theta0, size)
        optimizer = self.optimizer and optimizers.checked(self.optimizer, size)
        alpha = stepsizes.checked("alpha", self.alpha)
        return super()._bind(instances)._with(alpha=alpha, theta0=theta0, optimizer=optimizer)

    def theta_direction(self, z: Sample, state: State) -> Direction:
        """The direction of θ, from the sample ``z`` and the old iterates."""
        raise TypeError(f"{type(self).__name__} must define theta_direction(z, state)")

    def x_direction(self, z: Sample, state: State) -> Direction:
        return []

    def stepsizes(self, count: Array, dtype: Any = float) -> dict[str, Array]:
        return {"alpha": stepsizes.at(self.alpha, count, dtype)}

    def start(self, features: Array, traces: TraceState, count: Array) -> State:
        theta, x = _first("theta0", self.theta0, features), self._first_x(features)
        dual = None if self.mirror is None else self.mirror.to_dual(theta)
        moved = (theta if dual is None else dual, x)
        states = self.optimizer and tuple(optimizers.init(self.optimizer, vector) for vector in moved)
        return State(theta, x, traces, count, dual, count, count, states)

    def _first_x(self, features: Array) -> Array:
        return _first("x0", None, features)

    def update(self, state: State, z: Sample) -> State:
        return self.move(state, z, at=state)

    def move(self, state: State, z: Sample, at: State) -> State:
        """Step from ``state`` along the directions at the iterates of ``at``."""
        directions = [[*self.theta_direction(z, at), *self.penalty(at.theta)], self.x_direction(z, at)]
        rates = self.stepsizes(state.count, state.theta.dtype)
        return self.apply(state, directions, (rates["alpha"], rates.get("beta")))

    def penalty(self, theta: Array, weight: Any = 1.0) -> Direction:
        """−∇p(θ), the term that (4.1) adds."""
        return [] if self.regularizer is None else [(-weight, self.regularizer.gradient(theta))]

    def apply(self, state: State, directions: list[Direction], rates: tuple[Any, Any]) -> State:
        """Move θ (or θ*) and x along their directions at their rates, and apply the constraints."""
        vectors = (state.theta if self.mirror is None else state.dual, state.x)
        (moved, x), optimizer_states = self._advance(vectors, rates, directions, state)
        if self.mirror is None:
            dual, (theta, projections) = None, onto_ball(moved, self.theta_radius, state.theta_projections)
        else:
            dual, theta, projections = self.mirror.constrain(moved, state.theta_projections)  # (4.3)-(4.4)
        state = state._replace(theta=theta, dual=dual, theta_projections=projections, optimizer_states=optimizer_states)
        return self._with_x(state, x)

    def _advance(self, vectors: Any, rates: Any, directions: list[Direction], state: State) -> tuple[Any, Any]:
        plain = self.optimizer is None
        scaled = [
            [(rate * c if plain else c, v) for c, v in terms] for rate, terms in zip(rates, directions, strict=True)
        ]
        numbers = hints.once([[jnp.asarray(c, state.theta.dtype) for c, _ in terms] for terms in scaled])
        products = [
            [c * v for c, (_, v) in zip(row, terms, strict=True)] for row, terms in zip(numbers, scaled, strict=True)
        ]
        if plain:
            return [sum(terms, vector) for vector, terms in zip(vectors, products, strict=True)], None
        moves = [
            optimizers.step(self.optimizer, rate, vector, functools.reduce(jnp.add, terms), memory)
            if terms
            else (vector, memory)
            for rate, vector, terms, memory in zip(rates, vectors, products, state.optimizer_states, strict=True)
        ]
        return tuple(zip(*moves, strict=True))

    def _with_x(self, state: State, x: Array) -> State:
        return state

    def shared_settings(self) -> Any:
        return self.traces, stepsizes.shape_only(self.alpha)

    @property
    def aim(self) -> Aim:
        return Aim(self.theta_radius, self.mirror)

    def limit_settings(self) -> Self:
        bounded = self.mirror is not None and self.mirror.level is not None
        return self._with(alpha=0.0, theta0=None, optimizer=None, mirror=self.mirror if bounded else None)


class GradientTD(LinearAlgorithm):
    """Base of algorithms with a second iterate, which by default follows (3.2): xₙ₊₁ = Π(xₙ + βₙ(eδ − φφᵀxₙ)).

    Args:
        beta: the stepsize of x, of the same kinds as ``alpha``.
        eta: in place of ``beta``, the ratio in βₙ = ηαₙ (4.57).
        x_radius: the radius of the ball B_x, or None.
        x0: (d,) the first x, zero by default.
        x_update: ``"paper"`` for (3.2), or ``"weighted"`` to multiply φφᵀx by ρ too. The mean is the same.

    The other arguments are those of ``LinearAlgorithm``.
    """

    solves_minimax: ClassVar[bool] = False

    beta: Any = None
    _: dataclasses.KW_ONLY
    eta: Number = None
    x_radius: Number = None
    x0: Any = None
    x_update: str = static(default="paper")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.beta is None) == (self.eta is None):
            given = "neither" if self.beta is None else "both"
            raise ValueError(f"{type(self).__name__} needs exactly one of beta and eta (β = ηα); got {given}")
        self._set(
            beta=None if self.beta is None else stepsizes.read("beta", self.beta),
            eta=None if self.eta is None else number("eta", self.eta),
            x_radius=read_radius("x_radius", self.x_radius),
            x0=None if self.x0 is None else vector("x0", self.x0, "feature"),
            x_update=one_of("x_update", self.x_update, ("paper", "weighted")),
        )

    def _bind(self, instances: Instances) -> Self:
        _check_length("x0", self.x0, instances.first.n_features)
        return super()._bind(instances)._with(beta=stepsizes.checked("beta", self.beta))

    def x_direction(self, z: Sample, state: State) -> Direction:
        weight = z.rho if self.x_update == "weighted" else 1
        return [(z.delta(state.theta), z.e), (-weight * dot(z.phi, state.x), z.phi)]  # (3.2), (3.42)

    def stepsizes(self, count: Array, dtype: Any = float) -> dict[str, Array]:
        alpha = super().stepsizes(count, dtype)["alpha"]
        return {
            "alpha": alpha,
            "beta": self.eta * alpha if self.beta is None else stepsizes.at(self.beta, count, dtype),
        }

    def hyperparameters(self) -> dict[str, Any]:
        derived = self.eta is not None and not isinstance(self.alpha, stepsizes.Schedule)
        return swept_leaves(self._with(beta=self.alpha * self.eta) if derived else self)

    def _first_x(self, features: Array) -> Array:
        return _first("x0", self.x0, features)

    def _with_x(self, state: State, x: Array) -> State:
        x, projections = onto_ball(x, self.x_radius, state.x_projections)
        return state._replace(x=x, x_projections=projections)

    def shared_settings(self) -> Any:
        return super().shared_settings(), stepsizes.shape_only(self.beta)

    @property
    def aim(self) -> Aim:
        return super().aim._replace(x_radius=self.x_radius if self.solves_minimax else None)

    def limit_settings(self) -> Self:
        return super().limit_settings()._with(beta=0.0, eta=None, x0=None, x_radius=self.aim.x_radius)


def _check_length(name: str, value: Any, size: int) -> None:
    if value is not None and len(value) != size:
        raise ValueError(f"{name} has {len(value)} entries, but there are {size} features")


def _first(name: str, value: Any, features: Array) -> Array:
    _check_length(name, value, len(features))
    return with_lanes(np.zeros(len(features)) if value is None else value, features.ndim).astype(features.dtype)

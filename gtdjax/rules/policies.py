"""Parameterised policies μ(u | x, θ), each with its score ψ = ∇log μ."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import in_range, real_array, whole
from gtdjax.core.parts import Part, static
from gtdjax.problems.instances import Instances
from gtdjax.rules import hints
from gtdjax.rules.functions import Function
from gtdjax.rules.lanes import lookup_row, one_hot, per_run, total, with_lanes

__all__ = ["BinaryNetwork", "Custom", "Policy", "Softmax"]

MAX_HIDDEN_UNITS = 12


def read_features(features: Any, ranks: tuple[int, ...] = (2,)) -> Any:
    """None for one indicator for each state, "problem" for the problem's own, or a checked table."""
    if features is None or (isinstance(features, str) and features == "problem"):
        return features
    table = real_array("features", features)
    if table.ndim not in ranks or not table.size:
        raise ValueError(f"features must have one row for each state, or be 'problem'; its shape is {table.shape}")
    in_range("features", table, -np.inf, np.inf, "()")
    return table


def bind_features(features: Any, instances: Instances) -> Any:
    if isinstance(features, str):
        if instances.first.features is None:
            raise ValueError("features is 'problem', but the problem has none")
        return instances.each(lambda problem: problem.features, "state", "feature")
    if features is not None and len(features) != instances.first.n_states:
        raise ValueError(f"features has {len(features)} rows, but there are {instances.first.n_states} states")
    return features


class Policy(Part):
    """Base of policies. ``bind`` sets ``states`` and ``actions`` from the problem."""

    states: int = static(default=0, kw_only=True, repr=False)
    actions: int = static(default=0, kw_only=True, repr=False)

    def bind(self, instances: Instances) -> Self:
        return self._with(states=instances.first.n_states, actions=instances.first.n_actions)

    @property
    def size(self) -> int:
        """The length of θ."""
        raise TypeError(f"{type(self).__name__} must define size")

    @property
    def draws(self) -> int:
        """How many uniform numbers an action takes."""
        return 1

    def probabilities(self, theta: Array, state: Array) -> Array:
        """μ(· | state, θ), with the action on the first axis."""
        raise TypeError(f"{type(self).__name__} must define probabilities(theta, state)")

    def act(self, theta: Array, state: Array, uniforms: Array) -> tuple[Array, Array]:
        """An action, and the score of drawing it."""
        raise TypeError(f"{type(self).__name__} must define act(theta, state, uniforms)")

    def table(self, theta: Array) -> Array:
        """μ as an (S, A) table, for one θ."""
        return jax.vmap(lambda state: self.probabilities(theta, state))(jnp.arange(self.states, dtype=jnp.int32))


def _choose(probabilities: Array, uniform: Array) -> Array:
    """The action at which the cumulative probability passes ``uniform``."""
    passed = (uniform >= mass for mass in itertools.accumulate(probabilities[:-1]))
    return sum((flag.astype(jnp.int32) for flag in passed), jnp.zeros(jnp.shape(probabilities[0]), jnp.int32))


class Softmax(Policy):
    """μ(u | x, θ) ∝ exp(θᵀφ(x, u)), so that ψ = φ(x, u) − Σ μ(u′)φ(x, u′).

    Without ``features`` it is tabular, and θ[x·A + u] is the preference for u in x. With (S, d) features, or
    ``"problem"``, the state's features stand in the action's block θ[u·d : (u + 1)·d]. (S, A, K) gives φ in full.
    """

    features: Any = None
    by_action: bool = static(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        features = read_features(self.features, (2, 3))
        self._set(features=features, by_action=np.ndim(features) == 3)

    def bind(self, instances: Instances) -> Self:
        if self.by_action and self.features.shape[1] != instances.first.n_actions:
            raise ValueError(
                f"policy has {self.features.shape[1]} actions, but the problem has {instances.first.n_actions}"
            )
        return super().bind(instances)._with(features=bind_features(self.features, instances))

    @property
    def size(self) -> int:
        if self.features is None:
            return self.states * self.actions
        return self.features.shape[2] if self.by_action else self.features.shape[1] * self.actions

    def _preferences(self, theta: Array, state: Array) -> tuple[Array, Any]:
        if self.features is None:
            return lookup_row(theta.reshape(self.states, self.actions, *theta.shape[1:]), state), None
        if self.by_action:
            flat = lookup_row(jnp.reshape(self.features, (self.states, -1, *self.features.shape[3:])), state)
            phi = hints.once(flat).reshape(self.actions, self.size, *flat.shape[1:])
            return total(jnp.swapaxes(phi * theta, 0, 1)), phi
        phi = hints.once(lookup_row(self.features, state))
        return total(jnp.swapaxes(theta.reshape(self.actions, -1, *theta.shape[1:]) * phi, 0, 1)), phi

    def probabilities(self, theta: Array, state: Array) -> Array:
        return _softmax(self._preferences(theta, state)[0])

    def act(self, theta: Array, state: Array, uniforms: Array) -> tuple[Array, Array]:
        preferences, phi = self._preferences(theta, state)
        probabilities = hints.once(_softmax(hints.once(preferences)))
        action = hints.once(_choose(probabilities, uniforms[0]))
        surprise = hints.once(one_hot(action, self.actions).astype(theta.dtype) - probabilities)
        if self.by_action:
            return action, total(surprise[:, None] * phi)
        score = jnp.where(one_hot(state, self.states)[:, None], surprise, 0) if phi is None else surprise[:, None] * phi
        return action, score.reshape(self.size, *score.shape[2:])


def _softmax(preferences: Array) -> Array:
    weights = hints.once(jnp.exp(preferences - hints.once(jnp.max(preferences, 0))))
    return weights * hints.once(1 / total(weights))


class BinaryNetwork(Policy):
    """Layers of stochastic binary neurons. Unit i fires with probability σ(vᵢ), where vᵢ = Σ wᵢⱼuⱼ.

    The score is local, ψᵢⱼ = (uᵢ − σ(vᵢ))uⱼ, so the actor's update is a Hebbian rule gated by the TD error.
    The inputs are the state's ``features``, one indicator for each state by default. Each later layer sees the one
    before it and a constant 1. The last layer's firing spells the action in binary, lowest bit first, so the
    number of actions must be a power of two. θ holds each layer's weights (unit, input), row by row.
    """

    hidden: Any = static(default=(4,))
    features: Any = None

    def __post_init__(self) -> None:
        hidden = tuple(whole("each size in hidden", units, 1) for units in np.atleast_1d(self.hidden))
        self._set(hidden=hidden, features=read_features(self.features))

    def bind(self, instances: Instances) -> Self:
        if (actions := instances.first.n_actions).bit_count() != 1 or actions == 1:
            raise ValueError(
                f"policy spells its action in binary, so it has 2, 4, 8, … actions; the problem has {actions}"
            )
        return super().bind(instances)._with(features=bind_features(self.features, instances))

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        inputs = [
            self.states if self.features is None else self.features.shape[1],
            *(units + 1 for units in self.hidden),
        ]
        return list(zip((*self.hidden, self.actions.bit_length() - 1), inputs, strict=True))

    @property
    def size(self) -> int:
        return sum(units * inputs for units, inputs in self._shapes)

    @property
    def draws(self) -> int:
        return sum(units for units, _ in self._shapes)

    def _layers(self, theta: Array) -> list[Array]:
        parts = jnp.split(theta, list(itertools.accumulate(units * inputs for units, inputs in self._shapes))[:-1])
        return [part.reshape(*shape, *theta.shape[1:]) for part, shape in zip(parts, self._shapes, strict=True)]

    def _inputs(self, state: Array, dtype: Any) -> Array:
        return (one_hot(state, self.states) if self.features is None else lookup_row(self.features, state)).astype(
            dtype
        )

    def act(self, theta: Array, state: Array, uniforms: Array) -> tuple[Array, Array]:
        inputs, scores = hints.once(self._inputs(state, theta.dtype)), []
        for weights in self._layers(theta):
            chance = hints.once(jax.nn.sigmoid(hints.once(total(jnp.swapaxes(weights * inputs, 0, 1)))))
            fired, uniforms = (
                hints.once((uniforms[: len(chance)] < chance).astype(theta.dtype)),
                uniforms[len(chance) :],
            )
            scores.append(((fired - chance)[:, None] * inputs).reshape(-1, *fired.shape[1:]))
            inputs = hints.once(jnp.concatenate([fired, jnp.ones_like(fired[:1])]))
        return total(fired * with_lanes(2.0 ** np.arange(len(fired)), fired.ndim)).astype(jnp.int32), jnp.concatenate(
            scores
        )

    def probabilities(self, theta: Array, state: Array) -> Array:
        """Exactly, by summing over the firing patterns of the hidden layers."""
        if max(self.hidden, default=0) > MAX_HIDDEN_UNITS:
            raise ValueError(
                f"exact quantities sum over firing patterns, so hidden layers have at most {MAX_HIDDEN_UNITS} units"
            )

        def one_run(network: BinaryNetwork, theta: Array, state: Array) -> Array:
            patterns, chances = network._inputs(state, theta.dtype)[None], jnp.ones(1, theta.dtype)
            for weights in network._layers(theta):
                firing = (np.arange(2 ** len(weights))[:, None] >> np.arange(len(weights)) & 1).astype(theta.dtype)
                potential = patterns @ weights.T
                chances = chances @ jnp.exp(
                    potential @ firing.T - jnp.sum(jax.nn.softplus(potential), 1, keepdims=True)
                )
                patterns = jnp.column_stack([firing, jnp.ones(len(firing), theta.dtype)])
            return chances

        return per_run(one_run, theta.ndim - 1, self, theta, state)


class Custom(Policy):
    """A user's policy: a JAX function (θ, state) of one run that returns the A probabilities. θ has ``length`` entries.

    >>> policy = Custom(lambda theta, state: jax.nn.softmax(theta * state), length=4)
    """

    function: Any
    length: int = static()

    def __post_init__(self) -> None:
        self._set(function=Function.of("policy", self.function), length=whole("length", self.length, 1))

    def bind(self, instances: Instances) -> Self:
        actions, theta, state = instances.first.n_actions, np.zeros(self.length), np.int32(0)
        function = self.function.checked(f"policy, with the problem's {actions} actions,", (actions,), theta, state)
        with jax.enable_x64():
            chances = np.asarray(function.first_cell()(jnp.asarray(theta), jnp.asarray(state)))
        if not ((chances >= 0).all() and abs(chances.sum() - 1) < 1e-5):
            raise ValueError(f"policy must return probabilities that sum to 1, but gives {chances} in state 0 at θ = 0")
        return super().bind(instances)._with(function=function)

    @property
    def size(self) -> int:
        return self.length

    def probabilities(self, theta: Array, state: Array) -> Array:
        return self.function.in_lanes(theta.ndim - 1, theta, state)

    def act(self, theta: Array, state: Array, uniforms: Array) -> tuple[Array, Array]:
        def score(function: Function, theta: Array, state: Array, action: Array) -> Array:
            chances, pullback = jax.vjp(lambda theta: function(theta, state), theta)
            return pullback(jnp.where(one_hot(action, self.actions), 1 / chances, 0))[0]

        action = hints.once(_choose(hints.once(self.probabilities(theta, state)), uniforms[0]))
        return action, self.function.mapped(score, theta.ndim - 1, theta, state, action)

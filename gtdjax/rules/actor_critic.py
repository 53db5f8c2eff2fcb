"""The TD actor-critics of Di Castro, Volkinshtein and Meir (2008) and Di Castro and Meir (2010)."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.checks import number, vector
from gtdjax.core.parts import Number
from gtdjax.problems.control import ControlProblem
from gtdjax.problems.instances import Instances
from gtdjax.rules import hints, policies, stepsizes
from gtdjax.rules.algorithm import Algorithm
from gtdjax.rules.lanes import dot, lookup, lookup_row, one_hot, with_lanes
from gtdjax.rules.projections import read_radius


class Experience(NamedTuple):
    """A step from ``state`` to ``next_state``, and the score ψ of the action taken."""

    state: Any
    score: Array
    reward: Any
    next_state: Any


class State(NamedTuple):
    """The actor θ, the critic (h̃ or w), the estimate η̃, and the counts of steps and of returns to x*."""

    theta: Array
    critic: Array
    eta: Array
    count: Array  # type: ignore[assignment]
    cycles: Array
    extra: Any


def _boxed(values: Array, bound: Any) -> Array:
    return values if bound is None else jnp.clip(values, -bound, bound)


class Controller(Algorithm):
    """What the actor-critics share. After ``bind(problem)``, ``init``, ``act`` and ``step`` are pure, for one run.

    Args:
        stepsize: γ: a number, a ``gtdjax.stepsizes.Power`` or any JAX function of the count.
        critic_gain, reward_gain: Γ_h (or Γ_w) and Γ_η.
        policy: from ``gtdjax.policies``; a tabular softmax by default.
        theta_bound, value_bound: the half-widths of the boxes on θ and on the critic (Assumption B.1), or None.
        baseline: (S,) the f of Theorem 2.4, which the actor adds to the TD error.
        theta0: the first θ, zero by default. The critic and η̃ start at zero.
    """

    problem_type = ControlProblem

    stepsize: Any = 0.005
    critic_gain: Number = 4.0
    reward_gain: Number = 2.0
    policy: Any = dataclasses.field(default_factory=policies.Softmax)
    theta_bound: Number = None
    value_bound: Number = None
    _: dataclasses.KW_ONLY
    baseline: Any = None
    theta0: Any = None
    home: Any = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.policy, policies.Policy):
            raise ValueError("policy must come from gtdjax.policies; wrap a function in gtdjax.policies.Custom")
        self._set(
            stepsize=stepsizes.read("stepsize", self.stepsize),
            critic_gain=number("critic_gain", self.critic_gain),
            reward_gain=number("reward_gain", self.reward_gain),
            theta_bound=read_radius("theta_bound", self.theta_bound),
            value_bound=read_radius("value_bound", self.value_bound),
            baseline=None if self.baseline is None else vector("baseline", self.baseline, "state"),
            theta0=None if self.theta0 is None else vector("theta0", self.theta0, "feature"),
        )

    def _bind(self, instances: Instances) -> Self:
        policy = self.policy.bind(instances)
        for name, value, size in (("baseline", self.baseline, policy.states), ("theta0", self.theta0, policy.size)):
            if value is not None and len(value) != size:
                raise ValueError(f"{name} has {len(value)} entries, but needs {size} for this problem and policy")
        home = instances.each(lambda problem: np.int32(problem.recurrent_state))
        return self._with(policy=policy, home=home, stepsize=stepsizes.checked("stepsize", self.stepsize))

    def stepsizes(self, count: Array, dtype: Any = float) -> dict[str, Array]:
        return {"stepsize": stepsizes.at(self.stepsize, count, dtype)}

    def iterates(self, state: State) -> tuple[Array, ...]:
        return state.theta, state.critic, state.eta

    def shared_settings(self) -> Any:
        return stepsizes.shape_only(self.stepsize)

    def without_rates(self) -> Self:
        """Only what says how θ and the critic are to be read: the policy, the critic's features and x*."""
        names = (field.name for field in dataclasses.fields(self))
        return self._with(**{name: None for name in names if name not in ("policy", "features", "home")})

    @property
    def critic_size(self) -> int:
        return self.policy.states

    def values(self, critic: Array) -> Array:
        """h̃ in every state, for one run's critic."""
        return critic

    def init(self) -> State:
        """The state of a run at x*."""
        self._refuse_sweeps()
        if self.home is None:
            raise ValueError("call bind(problem) before init, so that the sizes are known")
        zero = jnp.zeros((1,) * jnp.ndim(self.home), jnp.result_type(self.critic_gain))
        theta = with_lanes(np.zeros(self.policy.size) if self.theta0 is None else self.theta0, zero.ndim + 1)
        critic, count = jnp.zeros((self.critic_size, *zero.shape), zero.dtype), jnp.zeros(zero.shape, int)
        first = State(theta.astype(zero.dtype), critic, zero, count, count, None)
        return first._replace(extra=self._first_extra(first))

    def _first_extra(self, state: State) -> Any:
        return None

    def act(self, state: State, observed: Any, uniforms: Array) -> tuple[Array, Array]:
        """The action in state ``observed`` and its score, from ``policy.draws`` uniform numbers."""
        return self.policy.act(state.theta, jnp.asarray(observed), uniforms)

    def step(self, state: State, experience: Experience) -> State:
        returned = experience.next_state == self.home
        following = self._update(state, experience, returned)
        return following._replace(count=state.count + 1, cycles=state.cycles + returned.astype(state.cycles.dtype))

    def _update(self, state: State, experience: Experience, returned: Array) -> State:
        raise TypeError(f"{type(self).__name__} must define _update")

    def _with_baseline(self, error: Array, state: Any) -> Array:
        return error if self.baseline is None else error + lookup(self.baseline, state)


class ActorCritic(Controller):
    """Algorithm 1, reconstructed from (B.1)-(B.8). Parameters are frozen between visits to x*.

    With d = r(x) − η̃ + h̃(x′) − h̃(x), at the end of cycle m:

        θ    += γₘ Σ ψ(d + f(x))
        h̃(x) += γₘ Γ_h Σ d, from the cycle's first visit to x; h̃(x*) stays 0
        η̃    += γₘ Γ_η Σ (r − η̃)

    Then θ and h̃ are clipped to their boxes. A schedule counts cycles. ``Controller`` describes the arguments.

    >>> import gtdjax as gj
    >>> result = gj.simulate(gj.problems.maze(), ActorCritic(stepsize=0.1), steps=1000, seeds=4)
    >>> result.average_reward.dims, result.cycles.dims
    (('seed', 'step'), ('seed',))
    """

    def _first_extra(self, state: State) -> Any:
        return state.theta, state.critic, state.eta, jnp.zeros_like(state.critic)

    def _update(self, state: State, experience: Experience, returned: Array) -> State:
        # The sums are gathered in copies of the parameters, which take effect when the cycle ends.
        x, (theta, h, eta, visited) = experience.state, state.extra
        gamma, surplus = self.stepsizes(state.cycles, eta.dtype)["stepsize"], experience.reward - state.eta
        d = hints.once(surplus + lookup(state.critic, experience.next_state) - lookup(state.critic, x))
        to_actor, to_critic = hints.once((gamma * self._with_baseline(d, x), gamma * self.critic_gain * d))
        visited = jnp.where(x == self.home, 0, jnp.where(one_hot(x, len(h)), 1, visited))
        theta, h = theta + to_actor * experience.score, h + to_critic * visited
        eta = eta + gamma * self.reward_gain * surplus
        theta = jnp.where(returned, _boxed(theta, self.theta_bound), theta)
        h = jnp.where(returned, _boxed(h, self.value_bound), h)
        theta, h, eta, visited = extra = hints.once((theta, h, eta, visited))
        return state._replace(
            theta=jnp.where(returned, theta, state.theta),
            critic=jnp.where(returned, h, state.critic),
            eta=jnp.where(returned, eta, state.eta),
            extra=extra,
        )


class OnlineActorCritic(Controller):
    """The single-time-scale actor-critic with a linear TD(λ) critic. At every step:

        e = λe + φ(x)                  d = r − η̃ + (φ(x′) − φ(x))ᵀw
        w = clip(w + γ Γ_w d e)        η̃ += γ Γ_η (r − η̃)        θ = clip(θ + γ ψ(d + f(x)))

    Args:
        features: the critic's (S, d) features, ``"problem"`` for the problem's own, or None for a table.
        lam: the critic's λ.
        actor_stepsize: in place of γ in the update of θ, for a two-time-scale algorithm.

    ``Controller`` describes the other arguments.
    """

    _: dataclasses.KW_ONLY
    features: Any = None
    lam: Number = 0.0
    actor_stepsize: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        actor = None if self.actor_stepsize is None else stepsizes.read("actor_stepsize", self.actor_stepsize)
        features = policies.read_features(self.features)
        self._set(features=features, lam=number("lam", self.lam, 0, 1, "[)"), actor_stepsize=actor)

    def _bind(self, instances: Instances) -> Self:
        actor = stepsizes.checked("actor_stepsize", self.actor_stepsize)
        return (
            super()
            ._bind(instances)
            ._with(features=policies.bind_features(self.features, instances), actor_stepsize=actor)
        )

    def stepsizes(self, count: Array, dtype: Any = float) -> dict[str, Array]:
        rates = super().stepsizes(count, dtype)
        actor = rates["stepsize"] if self.actor_stepsize is None else stepsizes.at(self.actor_stepsize, count, dtype)
        return rates | {"actor_stepsize": actor}

    @property
    def critic_size(self) -> int:
        return self.policy.states if self.features is None else self.features.shape[1]

    def values(self, critic: Array) -> Array:
        return critic if self.features is None else self.features @ critic

    def _phi(self, state: Any, dtype: Any) -> Array:
        state = jnp.asarray(state)
        return (one_hot(state, self.critic_size) if self.features is None else lookup_row(self.features, state)).astype(
            dtype
        )

    def _first_extra(self, state: State) -> Any:
        return jnp.zeros_like(state.critic)

    def _update(self, state: State, experience: Experience, returned: Array) -> State:
        gamma, actor_gamma = self.stepsizes(state.count, state.eta.dtype).values()
        phi, next_phi = hints.once([self._phi(x, state.eta.dtype) for x in (experience.state, experience.next_state)])
        trace, surplus = self.lam * state.extra + phi, experience.reward - state.eta
        d = hints.once(surplus + dot(next_phi - phi, state.critic))
        to_actor, to_critic = actor_gamma * self._with_baseline(d, experience.state), gamma * self.critic_gain * d
        to_actor, to_critic, trace = hints.once((to_actor, to_critic, trace))
        return state._replace(
            theta=_boxed(state.theta + to_actor * experience.score, self.theta_bound),
            critic=_boxed(state.critic + to_critic * trace, self.value_bound),
            eta=state.eta + gamma * self.reward_gain * surplus,
            extra=trace,
        )

"""The records of the actor-critics. The exact ones solve Poisson's equation for each run's policy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.parts import as_leaf, static
from gtdjax.engine.probes import Health
from gtdjax.problems.control import ControlProblem
from gtdjax.problems.instances import Instances
from gtdjax.rules.actor_critic import ControlState
from gtdjax.rules.description import ControlDescription
from gtdjax.rules.features import Features
from gtdjax.rules.learner import Learner
from gtdjax.rules.policies import Policy
from gtdjax.rules.primitives import once
from gtdjax.simulation.divergence import Bounded
from gtdjax.simulation.measures import Measure
from gtdjax.simulation.models import Builders, Model, build_model
from gtdjax.simulation.request import Request

FEW_STATES = 32
"""Up to here, eliminating states in all lanes at once beats a factorisation for each run."""


class Exact(Measure):
    """``quantity`` is η(θ), ‖∇η(θ)‖, or the critic's error: that of h̃ − h̃(x*) from h, weighted by the occupancy.

    ``rewards`` are those of the states, or their means for each state and action.
    """

    quantity: str = static()
    policy: Policy
    critic: Features
    home: Array
    transitions: Array
    rewards: Array

    @property
    def scratch(self) -> int:
        return 4 * len(self.rewards) ** 2

    def __call__(self, state: ControlState) -> Array:
        if self.quantity == "average_reward" and len(self.rewards) <= FEW_STATES:
            table = once(self.policy.table(state.theta))
            return _long_run_mean(jnp.sum(table[:, :, None] * self.transitions, 1), self._mean_rewards(table))
        return self._by_factorising(state.theta, state.critic)

    def _mean_rewards(self, table: Array) -> Array:
        return self.rewards if self.rewards.ndim == 1 else jnp.sum(table * self.rewards, 1)

    def _by_factorising(self, theta: Array, critic: Array) -> Array:
        home = (jnp.arange(len(self.rewards)) == self.home).astype(self.rewards.dtype)
        table, pullback = jax.vjp(self.policy.table, theta.astype(home.dtype))
        # (I − P + 1e*ᵀ)g = r gives g = h + η, and stays well conditioned when the policy shuns x*.
        system = jnp.eye(len(home)) - jnp.sum(table[..., None] * self.transitions, 1) + home
        if self.quantity == "average_reward":
            return home @ jnp.linalg.solve(system, self._mean_rewards(table))
        shifted, occupancy = _solve_both_ways(system, self._mean_rewards(table), home)
        if self.quantity == "gradient_norm":
            worth = self.transitions @ shifted + (0 if self.rewards.ndim == 1 else self.rewards)
            return jnp.linalg.norm(pullback(occupancy[:, None] * worth)[0])  # (A.1)
        gap = self.critic.values(critic) - shifted
        return jnp.sqrt(jnp.abs(occupancy) @ (gap - home @ gap) ** 2)


def _long_run_mean(chain: Array, rewards: Array) -> Array:
    """η, by merging the last state into those that lead to it until one is left.

    A row holds a state's reward and its moves per unit of time, so a merger is a weighted mean, and cannot overflow.
    """
    rows = jnp.concatenate([rewards[:, None], chain], 1)
    while len(rows := once(rows)) > 1:
        entering = rows[:-1, -1:]
        leaving = jnp.sum(rows[-1, 1:-1])
        both = entering + leaving
        own = jnp.where(both == 0, 1, leaving / both)
        merged = jnp.where(both == 0, 0, entering / both)
        rows = own * rows[:-1, :-1] + merged * rows[-1:, :-1]
    return rows[0, 0]


@jax.jit
def _solve_both_ways(matrix: Array, right: Array, left: Array) -> tuple[Array, Array]:
    factors = jax.scipy.linalg.lu_factor(matrix)
    return jax.scipy.linalg.lu_solve(factors, right), jax.scipy.linalg.lu_solve(factors, left, trans=1)


class ControlModel(Model):
    default_record = ("average_reward",)
    default_statistics = ("theta_mean",)

    def _exact(self, quantity: str) -> Exact:
        description = self.learner.description
        assert isinstance(description, ControlDescription)
        home = self.instances.each(lambda problem: problem.recurrent_state)
        transitions = self.instances.each(lambda problem: problem.transitions, "state", "action", "next_state")
        if any(problem.rewards.ndim > 1 for problem in self.instances.problems):
            rewards = self.instances.each(lambda problem: problem.action_rewards, "state", "action")
        else:
            rewards = self.instances.each(lambda problem: problem.rewards, "state")
        return Exact(quantity, description.policy, description.critic, home, transitions, rewards)

    def health(self) -> Health:
        reward = self.instances.each(lambda problem: np.abs(problem.paid).max() + problem.reward_std)
        one = as_leaf(np.float64(1))
        return Bounded({"critic": one, "eta": one}, {}, reward, as_leaf(np.float64(self.request.blow_up)))

    def records(self) -> Builders:
        return {
            name: functools.partial(self._exact, name) for name in ("average_reward", "gradient_norm", "critic_error")
        }


@build_model.register
def _(first: ControlProblem, instances: Instances[ControlProblem], learner: Learner, request: Request) -> Model:
    return ControlModel(instances, learner, request)

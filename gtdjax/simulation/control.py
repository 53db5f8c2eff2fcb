"""The records of the actor-critics. The exact ones solve Poisson's equation for each run's policy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gtdjax.core.parts import static
from gtdjax.engine.control_world import ControlWorld
from gtdjax.engine.probes import Probe
from gtdjax.engine.worlds import World
from gtdjax.problems.instances import Instances
from gtdjax.rules import hints
from gtdjax.rules.lanes import per_run, total, unbatched
from gtdjax.simulation.catalogue import Builders, Catalogue
from gtdjax.simulation.measures import Measure, Scalar

FEW_STATES = 32
"""Up to here, eliminating states in all lanes at once beats a factorisation for each run."""


class Critic(Scalar):
    dims = ("critic_feature",)


class Exact(Measure):
    """``quantity`` is η(θ), ‖∇η(θ)‖, or the critic's error: that of h̃ − h̃(x*) from h, weighted by the occupancy."""

    quantity: str = static()
    algorithm: Any
    transitions: Any
    rewards: Any

    @property
    def scratch(self) -> int:
        return 4 * len(self.rewards) ** 2

    def __call__(self, state: Any) -> Array:
        if self.quantity == "average_reward" and len(self.rewards) <= FEW_STATES:
            table = per_run(
                lambda policy, theta: policy.table(theta), state.count.ndim, self.algorithm.policy, state.theta
            )
            chain = total(jnp.swapaxes(hints.once(table)[:, :, None] * self.transitions, 0, 1))
            return _long_run_mean(chain, self.rewards)
        return per_run(Exact._of_one_run, state.count.ndim, self, state.theta, state.critic)

    def _of_one_run(self, theta: Array, critic: Array) -> Array:
        home = (jnp.arange(len(self.rewards)) == self.algorithm.home).astype(self.rewards.dtype)
        table, pullback = jax.vjp(self.algorithm.policy.table, theta.astype(home.dtype))
        # (I − P + 1e*ᵀ)g = r gives g = h + η, and stays well conditioned when the policy shuns x*.
        system = jnp.eye(len(home)) - jnp.sum(table[..., None] * self.transitions, 1) + home
        if self.quantity == "average_reward":
            return home @ unbatched(jnp.linalg.solve)(system, self.rewards)
        shifted, occupancy = unbatched(_solve_both_ways)(system, self.rewards, home)
        if self.quantity == "gradient_norm":
            return jnp.linalg.norm(pullback(occupancy[:, None] * (self.transitions @ shifted))[0])  # (A.1)
        gap = self.algorithm.values(critic) - shifted
        return jnp.sqrt(jnp.abs(occupancy) @ (gap - home @ gap) ** 2)


def _long_run_mean(chain: Array, rewards: Array) -> Array:
    """η in each lane, by merging the last state into those that lead to it until one is left.

    A row holds a state's reward and its moves per unit of time, so a merger is a weighted mean, and cannot overflow.
    """
    rows = jnp.concatenate([jnp.broadcast_to(rewards[:, None], chain[:, :1].shape), chain], 1)
    while len(rows := hints.once(rows)) > 1:
        entering, leaving = rows[:-1, -1:], total(rows[-1, 1:-1])
        both = entering + leaving
        own, merged = hints.once((jnp.where(both == 0, 1, leaving / both), jnp.where(both == 0, 0, entering / both)))
        rows = own * rows[:-1, :-1] + merged * rows[-1, :-1]
    return rows[0, 0]


def _solve_both_ways(matrix: Array, right: Array, left: Array) -> tuple[Array, Array]:
    factors = jax.scipy.linalg.lu_factor(matrix)
    return jax.scipy.linalg.lu_solve(factors, right), jax.scipy.linalg.lu_solve(factors, left, trans=1)


class ControlCatalogue(Catalogue):
    default_record = ("average_reward",)
    default_statistics = ("theta_mean",)

    @staticmethod
    def world(instances: Instances) -> World:
        return ControlWorld.of(instances.problems)

    @property
    def width(self) -> int:
        return self.algorithm.policy.size

    def _exact(self, quantity: str) -> Exact:
        transitions = self.instances.each(lambda problem: problem.transitions, "state", "action", "next_state")
        rewards = self.instances.each(lambda problem: problem.rewards, "state")
        return Exact(quantity, self.algorithm.without_rates(), transitions, rewards)

    def record_builders(self) -> Builders:
        return super().record_builders() | {
            "average_reward": lambda: self._exact("average_reward"),
            "gradient_norm": lambda: self._exact("gradient_norm"),
            "critic_error": lambda: self._exact("critic_error"),
            "eta_estimate": lambda: Scalar("eta"),
            "critic": lambda: Critic("critic"),
        }

    def last_values(self) -> dict[str, Probe]:
        return super().last_values() | {
            "final_critic": Critic("critic"),
            "final_eta": Scalar("eta"),
            "cycles": Scalar("cycles"),
        }

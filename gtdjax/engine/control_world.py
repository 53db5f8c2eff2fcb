"""Transitions that depend on the actor. The runs of a seed share random numbers, not states."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.core.parts import static
from gtdjax.engine import randomness
from gtdjax.engine.alias import AliasTable
from gtdjax.engine.worlds import World
from gtdjax.problems.control import ControlProblem
from gtdjax.rules import hints
from gtdjax.rules.actor_critic import Experience
from gtdjax.rules.lanes import gather


class ControlWorld(World):
    """The tables of one or more control problems. A position is a problem's first row, and the state in it."""

    shares_trajectories = False

    states: int = static()
    actions: int = static()
    alias: AliasTable
    next_state: Any
    reward: Any
    reward_std: Any
    recurrent_state: Any

    @classmethod
    def of(cls, problems: Sequence[ControlProblem]) -> "ControlWorld":
        states, actions = problems[0].n_states, problems[0].n_actions
        rows = [problem.table.positions // states + index * states * actions for index, problem in enumerate(problems)]
        noise = np.repeat([problem.reward_std for problem in problems], states)
        return cls(
            states,
            actions,
            AliasTable.build(np.concatenate(rows), np.concatenate([problem.table.values for problem in problems])),
            np.concatenate([problem.table.positions % states for problem in problems]).astype(np.int32),
            np.concatenate([problem.rewards for problem in problems]),
            noise if noise.any() else None,
            np.array([problem.recurrent_state for problem in problems], np.int32),
        )

    def start(self, algorithm: Any, seeds: Array, instance: Array) -> tuple[Any, Any]:
        return (instance * self.states, gather(self.recurrent_state, instance)), algorithm.init()

    def draw(self, algorithm: Any, seeds: Array, block: Array) -> Any:
        noise = None if self.reward_std is None else randomness.reward_noise(seeds, block)
        return (
            randomness.action_uniforms(seeds, block, algorithm.policy.draws),
            randomness.edge_bits(seeds, block),
            noise,
        )

    def step(self, algorithm: Any, position: Any, state: Any, draw: Any) -> tuple[Any, Any]:
        (offset, observed), (uniforms, bits, noise) = position, draw
        action, score = algorithm.act(state, observed, uniforms)
        # A run that has diverged may name any action, and must stay inside the tables.
        row = (offset + observed) * self.actions + jnp.clip(action, 0, self.actions - 1)
        following, reward = gather(self.next_state, self.alias.draw(row, bits)), gather(self.reward, offset + observed)
        if noise is not None:
            reward += gather(self.reward_std, offset + observed) * noise.astype(reward.dtype)
        following, reward = hints.once((following, reward))
        return (offset, following), algorithm.step(state, Experience(observed, score, reward, following))

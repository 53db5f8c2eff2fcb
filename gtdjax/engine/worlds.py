"""Where transitions come from: a problem's tables on the device, and how a run moves through them."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gtdjax.core.parts import Part
from gtdjax.engine import randomness
from gtdjax.engine.alias import AliasTable
from gtdjax.problems.problem import Problem
from gtdjax.rules import hints
from gtdjax.rules.lanes import gather, lookup_row
from gtdjax.rules.transition import Transition

ALWAYS_READ = ("reward", "discount", "rho")
LARGE_TABLE_BYTES = 2**18


class World(Part):
    """Tables shared by all runs. ``instance`` is the index of a run's problem among those in the tables."""

    shares_trajectories: ClassVar[bool] = True

    def start(self, algorithm: Any, seeds: Array, instance: Array) -> tuple[Any, Any]:
        """The first position and the algorithm's first state."""
        raise TypeError(f"{type(self).__name__} must define start")

    def draw(self, algorithm: Any, seeds: Array, block: Array) -> Any:
        """The randomness of one block, with the steps on the first axis."""
        raise TypeError(f"{type(self).__name__} must define draw")

    def step(self, algorithm: Any, position: Any, state: Any, draw: Any) -> tuple[Any, Any]:
        """The next position and state."""
        raise TypeError(f"{type(self).__name__} must define step")


class Position(NamedTuple):
    row: Array
    features: Array


class EdgeColumns(NamedTuple):
    """What a step reads from an edge. Each problem has one row for each state, and a last one for its start."""

    next_row: Any
    next_state: Any
    reward: Any
    discount: Any
    rho: Any
    behavior: Any
    target: Any
    next_interest: Any


class Walk(World):
    """Transitions that do not depend on the iterates, so that all runs of a seed share them."""

    columns: EdgeColumns
    features: Any

    def first_edge(self, seeds: Array, instance: Array) -> Array:
        raise TypeError(f"{type(self).__name__} must define first_edge")

    def next_edge(self, row: Array, draw: Any) -> tuple[Array, Array | None]:
        """The edge taken, and the reward if it is not the edge's own."""
        raise TypeError(f"{type(self).__name__} must define next_edge")

    def _position(self, row: Array) -> Position:
        return Position(row, hints.once(lookup_row(self.features, row)))

    def start(self, algorithm: Any, seeds: Array, instance: Array) -> tuple[Position, Any]:
        edge = self.first_edge(seeds, instance)
        entered = EdgeColumns(*(gather(column, edge) for column in self.columns))
        position = self._position(entered.next_row)
        return position, algorithm.init(position.features, entered.next_state, entered.next_interest)

    def _read(self, edge: Array) -> EdgeColumns:
        # JAX 0.12 breaks up a kernel in which two large tables could be read at once. The entries are finite,
        # so adding isnan changes nothing, but makes each read wait for the last.
        in_turn, taken = hints.active() and self.columns.reward.nbytes >= LARGE_TABLE_BYTES, {}
        for name in ALWAYS_READ:
            taken[name] = hints.once(gather(getattr(self.columns, name), edge))
            edge = edge + jnp.isnan(taken[name]).astype(edge.dtype) if in_turn else edge
        # One hint for each column lets the compiler drop the columns that an algorithm ignores.
        others = {name: column for name, column in self.columns._asdict().items() if name not in taken}
        return EdgeColumns(**taken, **{name: hints.once(gather(column, edge)) for name, column in others.items()})

    def step(self, algorithm: Any, position: Position, state: Any, draw: Any) -> tuple[Position, Any]:
        edge, reward = hints.once(self.next_edge(position.row, draw))
        taken = self._read(edge)
        following = self._position(taken.next_row)
        transition = Transition(
            position.features,
            following.features,
            taken.reward if reward is None else reward,
            taken.discount,
            taken.rho,
            taken.next_state,
            taken.behavior,
            taken.target,
            taken.next_interest,
        )
        return following, algorithm.step(state, transition)


class RandomWalk(Walk):
    """The behaviour chain."""

    alias: AliasTable
    start_rows: Any
    reward_std: Any

    def first_edge(self, seeds: Array, instance: Array) -> Array:
        return self.alias.draw(gather(self.start_rows, instance), randomness.first_bits(seeds))

    def draw(self, algorithm: Any, seeds: Array, block: Array) -> Any:
        noise = None if self.reward_std is None else randomness.reward_noise(seeds, block)
        return randomness.edge_bits(seeds, block), noise

    def next_edge(self, row: Array, draw: Any) -> tuple[Array, Array | None]:
        bits, noise = draw
        edge = self.alias.draw(row, bits)
        if noise is None:
            return edge, None
        mean = gather(self.columns.reward, edge)
        return edge, mean + gather(self.reward_std, edge) * noise.astype(mean.dtype)


class GivenWalk(Walk):
    """A recorded trajectory. ``path`` holds the edges in blocks, and ``entry`` the edge that enters the first state."""

    entry: Any
    path: Any
    rewards: Any

    def first_edge(self, seeds: Array, instance: Array) -> Array:
        return jnp.full(seeds.shape, self.entry)

    def draw(self, algorithm: Any, seeds: Array, block: Array) -> Any:
        rows = (lax.dynamic_index_in_dim(column, block) for column in (self.path, self.rewards))
        return tuple(row.reshape(-1, *[1] * seeds.ndim) for row in rows)

    def next_edge(self, row: Array, draw: Any) -> tuple[Array, Array | None]:
        return draw


def edge_columns(problem: Problem, first_states: np.ndarray, offset: int = 0) -> EdgeColumns:
    """The problem's edges, followed by one that enters each of ``first_states``."""
    edges = problem.edges
    entered = np.concatenate([edges.next_state, first_states]).astype(np.int32)
    payoffs = (edges.reward, edges.discount, edges.rho, edges.behavior, edges.target)
    padded = (np.concatenate([column, np.zeros(len(first_states))]) for column in payoffs)
    return EdgeColumns(entered + np.int32(offset), entered, *padded, problem.interest[entered])  # type: ignore[call-arg]


_walks: weakref.WeakKeyDictionary[Problem, RandomWalk] = weakref.WeakKeyDictionary()


def random_walk(problems: Sequence[Problem]) -> RandomWalk:
    """The tables of all the problems, one after another."""
    if len(problems) > 1:
        return _join(problems)
    if problems[0] not in _walks:
        _walks[problems[0]] = _join(problems)
    return _walks[problems[0]]


def _join(problems: Sequence[Problem]) -> RandomWalk:
    size = problems[0].n_states + 1
    columns, rows, probabilities, noise = [], [], [], []
    for index, problem in enumerate(problems):
        start = _rounded(problem.xi) if problem.start is None else problem.start
        first_states = np.flatnonzero(start)
        columns.append(edge_columns(problem, first_states, index * size))
        rows += [problem.edges.state + index * size, np.full(len(first_states), (index + 1) * size - 1)]
        probabilities += [problem.edges.probability, start[first_states]]
        noise += [problem.edges.reward_std, np.zeros(len(first_states))]
    start_row = np.zeros((1, problems[0].n_features))
    reward_std = np.concatenate(noise)
    return RandomWalk(
        columns=EdgeColumns(*map(np.concatenate, zip(*columns, strict=True))),
        features=np.concatenate([block for problem in problems for block in (problem.features, start_row)]),
        alias=AliasTable.build(np.concatenate(rows), np.concatenate(probabilities)),
        start_rows=np.arange(1, len(problems) + 1, dtype=np.int32) * size - 1,
        reward_std=reward_std if reward_std.any() else None,
    )


def _rounded(xi: np.ndarray) -> np.ndarray:
    # The last digits of ξ depend on the linear algebra library, and must not change a seed's first state.
    mantissa, exponent = np.frexp(np.where(xi > 1e-9 / len(xi), xi, 0))
    rounded = np.ldexp(np.round(mantissa * 2**20), exponent)
    return rounded / rounded.sum()

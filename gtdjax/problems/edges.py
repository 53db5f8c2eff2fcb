"""The table of edges to which every problem reduces."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gtdjax.problems.markov import Matrix
from gtdjax.problems.tables import MAX_ENTRIES, Table


class Edges(NamedTuple):
    """Every transition that the behaviour can take, ordered by the state that it leaves.

    ``probability`` is the edge's chance under the behaviour. ``behavior`` and ``target`` are μ and π:
    the probabilities of the action in an MDP, and of the transition in a pair of chains.
    """

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    behavior: np.ndarray
    target: np.ndarray
    reward: np.ndarray
    reward_std: np.ndarray
    discount: np.ndarray

    @property
    def rho(self) -> np.ndarray:
        return self.target / self.behavior

    @property
    def target_probability(self) -> np.ndarray:
        return self.probability * self.rho

    def take(self, index: np.ndarray) -> "Edges":
        return Edges(*(column[index] for column in self))

    def with_loops(self, states: np.ndarray) -> "Edges":
        """Give states that have no edge, and are never visited, a loop that makes their value 0."""
        one, zero = np.ones(len(states)), np.zeros(len(states))
        loops = Edges(states, np.zeros_like(states), states, one, one, one, zero, zero, zero)
        joined = Edges(*map(np.concatenate, zip(self, loops, strict=True)))
        return joined.take(np.argsort(joined.state, kind="stable"))

    def matrix(self, weights: np.ndarray) -> Matrix:
        """The (S, S) matrix that sums ``weights`` over the edges from each state to each next state."""
        size = int(self.state[-1]) + 1
        starts = np.searchsorted(self.state, np.arange(size + 1))
        matrix = scipy.sparse.csr_array((weights, self.next_state, starts), shape=(size, size), copy=True)
        matrix.sum_duplicates()
        return matrix

    def per_state(self, weights: np.ndarray) -> np.ndarray:
        """The sum of ``weights`` over the edges that leave each state."""
        return np.bincount(self.state, weights)


def chain_edges(target: Any, behavior: Any, rewards: Any, discount: Any, reward_std: Any) -> Edges:
    mu = Table.read("behavior", behavior)
    if len(mu.shape) != 2 or mu.shape[0] != mu.shape[1] or not mu.shape[0]:
        raise ValueError(f"behavior has shape {mu.shape}, but must be a square matrix (states, states)")
    mu = mu.stochastic()
    pi = Table.read("target", target).shaped(mu.shape).stochastic()
    _check_coverage(pi, mu, "moves from state {} to state {}")
    check_size(len(mu.values))
    state, next_state = mu.index
    shapes = ((), mu.shape[:1], mu.shape)
    return Edges(
        state=state,
        action=np.full(len(state), -1),
        next_state=next_state,
        probability=mu.values,
        behavior=mu.values,
        target=pi.at(state, next_state),
        **_payoffs(rewards, reward_std, discount, shapes, (state, next_state)),
    )


def policies(
    target: Any, behavior: Any, shape: tuple[int, ...], terminal: np.ndarray | None = None
) -> tuple[Table, Table]:
    """π and μ. Their rows for terminal states may be empty."""
    needed = True if terminal is None else ~terminal
    mu = Table.read("behavior", behavior).shaped(shape).stochastic(needed)
    pi = Table.read("target", target).shaped(shape).stochastic(needed)
    _check_coverage(pi, mu, "in state {} takes action {}", ignored=terminal)
    return pi, mu


def mdp_edges(
    dynamics: Table, target: Any, behavior: Any, rewards: Any, discount: Any, reward_std: Any, terminal: np.ndarray
) -> Edges:
    """The edges that leave the states that are not terminal."""
    policy_shape = dynamics.shape[:2]
    pi, mu = policies(target, behavior, policy_shape, terminal)
    taken = (mu.dense() > 0) & ~terminal[:, None]
    dynamics = dynamics.stochastic(taken)
    used = taken[dynamics.index[:2]]
    check_size(int(used.sum()))
    state, action, next_state = (index[used] for index in dynamics.index)
    shapes = ((), policy_shape[:1], policy_shape, dynamics.shape)
    return Edges(
        state=state,
        action=action,
        next_state=next_state,
        probability=mu.at(state, action) * dynamics.values[used],
        behavior=mu.at(state, action),
        target=pi.at(state, action),
        **_payoffs(rewards, reward_std, discount, shapes, (state, action, next_state)),
    )


def restarted(edges: Edges, ends: np.ndarray, start: np.ndarray) -> Edges:
    """Redirect each edge that ``ends`` an episode to the start states, with discount 0."""
    first_states = np.flatnonzero(start)
    copies = np.where(ends, len(first_states), 1)
    check_size(int(copies.sum()))
    edges, ends = edges.take(np.repeat(np.arange(len(ends)), copies)), np.repeat(ends, copies)
    edges.next_state[ends] = np.resize(first_states, ends.sum())
    edges.probability[ends] *= start[edges.next_state[ends]]
    edges.discount[ends] = 0.0
    return edges


def _payoffs(
    rewards: Any, reward_std: Any, discount: Any, shapes: tuple[tuple[int, ...], ...], index: tuple[np.ndarray, ...]
) -> dict[str, np.ndarray]:
    def read(name: str, array: Any) -> Table:
        table = Table.read(name, array)
        stacked = scipy.sparse.issparse(array) and table.shape == (np.prod(shapes[-1][:-1]), shapes[-1][-1])
        return dataclasses.replace(table, shape=shapes[-1]) if stacked else table

    gamma = read("discount", discount).shaped(*shapes[:2], shapes[-1]).within(0, 1)
    return {
        "reward": read("rewards", rewards).shaped(*shapes).within().at(*index),
        "reward_std": read("reward_std", reward_std).shaped(*shapes).within(0).at(*index),
        "discount": gamma.at(index[-1]) if len(gamma.shape) == 1 else gamma.at(*index),
    }


def _check_coverage(pi: Table, mu: Table, wording: str, ignored: np.ndarray | None = None) -> None:
    rows, columns = pi.index
    uncovered = mu.at(rows, columns) == 0
    if ignored is not None:
        uncovered &= ~ignored[rows]
    if uncovered.any():
        first = np.argmax(uncovered)
        raise ValueError(
            f"target {wording.format(rows[first], columns[first])} with probability {pi.values[first]:.6g}, "
            "but behavior never does (Condition 2.1)"
        )


def check_size(count: int) -> None:
    if count > MAX_ENTRIES:
        raise ValueError(f"the problem has {count:,} possible transitions; the limit is {MAX_ENTRIES:,}")

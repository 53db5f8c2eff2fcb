"""Edges made from other descriptions: the action values of an MDP, and gymnasium's transition tables."""

from typing import Any

import numpy as np

from gtdjax.problems.edges import Edges, check_size, policies, restarted
from gtdjax.problems.tables import Table


def action_value_edges(edges: Edges, actions: int) -> tuple[Edges, np.ndarray]:
    """The chains on pairs s·A + a (footnote 2 of Yu's report), and the behaviour policy (S, A).

    The step from (s, a) to (s′, a′) has ρ = π(a′|s′) / μ(a′|s′).
    """
    mu, pi = np.zeros((2, edges.state[-1] + 1, actions))
    mu[edges.state, edges.action], pi[edges.state, edges.action] = edges.behavior, edges.target
    check_size(len(edges.state) * actions)
    origin, following = np.nonzero(mu[edges.next_state])
    old, chosen = edges.take(origin), (edges.next_state[origin], following)
    pairs = old._replace(
        state=old.state * actions + old.action,
        action=following,
        next_state=old.next_state * actions + following,
        probability=old.probability / old.behavior * mu[chosen],
        behavior=mu[chosen],
        target=pi[chosen],
    )
    return pairs.with_loops(np.flatnonzero(mu == 0)), mu


def gymnasium_table(env: Any) -> tuple[dict[int, dict[int, list[tuple]]], np.ndarray, str]:
    """The transition table, the distribution of the first state and the name of an environment, or of its id."""
    if isinstance(env, str):
        try:
            import gymnasium
        except ImportError:
            raise ValueError(f"making {env!r} needs gymnasium: pip install gymnasium") from None
        try:
            env = gymnasium.make(env)
        except gymnasium.error.Error as error:
            raise ValueError(f"gymnasium cannot make {env!r}: {error}") from error
    inner = getattr(env, "unwrapped", env)
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
        raise ValueError(f"env must publish a transition table P, as FrozenLake, CliffWalking and Taxi do; got {env}")
    return inner.P, inner.initial_state_distrib, getattr(getattr(env, "spec", None), "id", type(inner).__name__)


def gymnasium_edges(table: dict, target: Any, behavior: Any, discount: float, start: np.ndarray) -> Edges:
    """One edge for each outcome, so that outcomes with one next state keep their own rewards and endings."""
    shape = len(table), len(table[0])
    outcomes = np.array(
        [(s, a, *each) for s in range(shape[0]) for a in range(shape[1]) for each in table[s][a]], float
    )
    state, action, next_state = outcomes[:, [0, 1, 3]].T.astype(np.int64)
    sums = np.bincount(state * shape[1] + action, outcomes[:, 2])
    Table("the probabilities of env.P", (*shape, 1), np.arange(len(sums)), sums).stochastic()
    uniform = np.full(shape, 1 / shape[1])
    pi, mu = (policy.at(state, action) for policy in policies(target, uniform if behavior is None else behavior, shape))
    ones, kept = np.ones(len(state)), mu * outcomes[:, 2] > 0
    edges = Edges(state, action, next_state, mu * outcomes[:, 2], mu, pi, outcomes[:, 4], 0 * ones, discount * ones)
    return restarted(edges.take(kept), outcomes[kept, 5] > 0, start)

"""An off-policy evaluation problem (Section 2.1 of Yu's report)."""

import dataclasses
import functools
from typing import Any

import numpy as np

from gtdjax.core.checks import plain_number, vector
from gtdjax.problems import conversions, markov
from gtdjax.problems.edges import Edges, chain_edges, mdp_edges, restarted
from gtdjax.problems.stationary import stationary
from gtdjax.problems.tables import Table, read_features, read_start, read_terminal, read_transitions

MAX_FEATURES = 10_000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A target policy to evaluate from a behaviour policy's transitions, with linear features.

    Build one with ``from_chains`` or ``from_mdp``, or take one from ``gtdjax.problems``.
    """

    edges: Edges
    features: np.ndarray
    start: np.ndarray | None
    interest: np.ndarray
    theta0: np.ndarray | None = None
    name: str = "Problem"
    n_actions: int | None = None
    is_independent: bool = False

    @classmethod
    def from_chains(
        cls,
        *,
        target: Any,
        behavior: Any,
        rewards: Any,
        discount: Any,
        features: Any,
        reward_std: Any = 0.0,
        start: Any = None,
        interest: Any = None,
        theta0: Any = None,
        name: str = "Problem",
    ) -> "Problem":
        """Two Markov chains P and P° on S states, with ρ(s, s′) = P(s, s′) / P°(s, s′).

        Args:
            target, behavior: (S, S) transition matrices, dense or ``scipy.sparse``.
            rewards: (S,) for the state left, or (S, S).
            discount: a number, (S,) for the state entered, or (S, S).
            features: (S, d). The columns may be dependent.
            reward_std: the standard deviation of Gaussian noise on the rewards: a number, or shaped as they may be.
            start: the first state, or its distribution. The default is the behaviour's stationary distribution.
            interest: (S,) weights of the value error and of ETD's emphasis.
            theta0: (d,) the θ₀ of algorithms that name none.
            name: what results call the problem.

        >>> Problem.from_chains(target=[[0.7, 0.3], [0.4, 0.6]], behavior=[[0.9, 0.1], [0.2, 0.8]],
        ...                     rewards=[1, -2], discount=0.8, features=[[1], [2]]).xi.round(4)
        array([0.6667, 0.3333])
        """
        edges = chain_edges(target, behavior, rewards, discount, reward_std)
        return cls._from_edges(edges, features, read_start(start, edges.state[-1] + 1), interest, theta0, name)

    @classmethod
    def from_mdp(
        cls,
        *,
        transitions: Any,
        target: Any,
        behavior: Any,
        rewards: Any,
        discount: Any,
        features: Any,
        reward_std: Any = 0.0,
        start: Any = None,
        interest: Any = None,
        terminal: Any = (),
        theta0: Any = None,
        name: str = "Problem",
    ) -> "Problem":
        """An MDP with S states and A actions and two policies, with ρ(s, a) = π(a|s) / μ(a|s).

        Args:
            transitions: (S, A, S). In sparse form, also an (S·A, S) matrix or a list of A matrices (S, S).
            target, behavior: (S, A) policies.
            rewards: (S,) for the state left, (S, A) or (S, A, S).
            discount: a number, (S,) for the state entered, or (S, A, S).
            terminal: states whose entry ends the episode: the discount is 0, and the run goes on from ``start``.

        The other arguments are those of ``from_chains``.
        """
        dynamics = read_transitions(transitions)
        first = read_start(start, dynamics.shape[0])
        ends = read_terminal(terminal, dynamics.shape[0])
        edges = mdp_edges(dynamics, target, behavior, rewards, discount, reward_std, ends)
        if ends.any():
            if first is None:
                raise ValueError("start is required with terminal states: it says where each episode begins")
            if first[ends].any():
                raise ValueError(f"start includes the terminal state {np.argmax(ends & (first > 0))}")
            edges = restarted(edges, ends[edges.next_state], first).with_loops(np.flatnonzero(ends))
        return cls._from_edges(edges, features, first, interest, theta0, name, dynamics.shape[1])

    @classmethod
    def from_gymnasium(
        cls, env: Any, *, target: Any, discount: float, behavior: Any = None, features: Any = None, interest: Any = None
    ) -> "Problem":
        """An environment that publishes its transition table, such as FrozenLake, CliffWalking or Taxi, or its id.

        An episode ends where the table says that it terminates; time limits are ignored. By default the behaviour
        is uniform and the features are tabular.
        """
        table, distribution, name = conversions.gymnasium_table(env)
        start, gamma = read_start(distribution, len(table)), plain_number("discount", discount, 0, 1, "[]")
        assert start is not None
        edges = conversions.gymnasium_edges(table, target, behavior, gamma, start)
        phi = np.eye(len(table)) if features is None else features
        return cls._from_edges(edges, phi, start, interest, None, name, len(table[0]))

    def action_values(self, features: Any = None) -> "Problem":
        """The problem of evaluating q_π, whose state s·A + a is the pair (s, a).

        ``features`` is (S·A, d) or (S, A, d). By default the state's features stand in the action's block.
        A pair that the behaviour never takes is never visited, and its value is not worked out.
        """
        if (actions := self.n_actions) is None:
            raise ValueError("action_values needs a problem with actions; build it with from_mdp")
        edges, mu = conversions.action_value_edges(self.edges, actions)
        if features is None:
            features = np.einsum("ab,sd->sabd", np.eye(actions), self.features).reshape(mu.size, -1)
        elif np.ndim(features) == 3 and np.shape(features)[:2] == mu.shape:
            features = np.reshape(features, (mu.size, -1))
        start = ((self.xi if self.start is None else self.start)[:, None] * mu).ravel()
        interest = np.repeat(self.interest, actions)
        pairs = self._from_edges(edges, features, start, interest, None, f"action values of {self.name}", actions)
        return pairs.independent() if self.is_independent else pairs

    @classmethod
    def _from_edges(
        cls, edges: Edges, features: Any, start: Any, interest: Any, theta0: Any, name: str, actions: int | None = None
    ) -> "Problem":
        size = int(edges.state[-1]) + 1
        weights = Table.read("interest", np.ones(size) if interest is None else interest).shaped((size,)).within(0)
        first_theta = None if theta0 is None else np.asarray(vector("theta0", theta0, "feature"))
        return cls(edges, read_features(features, size), start, weights.dense(), first_theta, str(name), actions)

    def __post_init__(self) -> None:
        if self.n_features > MAX_FEATURES:
            raise ValueError(f"features has {self.n_features:,} columns; the limit is {MAX_FEATURES:,}")
        if self.theta0 is not None and self.theta0.shape != (self.n_features,):
            raise ValueError(f"theta0 has shape {self.theta0.shape}, but there are {self.n_features} features")
        self._check_irreducible()
        if (undefined := self._endless & self.visited).any():
            raise ValueError(
                f"the value of state {np.argmax(undefined)} is undefined (Condition 2.1): from there, "
                "discount is 1 on every transition that target can take; lower discount or end the episodes"
            )
        for name, table in (("features", self.features), ("interest", self.interest)):
            if not table[self.visited].any():
                raise ValueError(f"{name} is zero in every state that behavior visits")
        # Derived values are cached, so the tables must not change.
        for array in (*self.edges, self.features, self.start, self.interest, self.theta0):
            if array is not None:
                array.flags.writeable = False

    def _check_irreducible(self) -> None:
        if pair := markov.unreachable_pair(self.behavior_matrix, self.visited):
            remedy = (
                "give a start inside one closed class, or name the terminal states"
                if self.start is None
                else "every state that it reaches from start must lead back; are terminal states missing?"
            )
            raise ValueError(f"behavior is reducible: state {pair[0]} never leads to state {pair[1]}; {remedy}")

    @property
    def n_states(self) -> int:
        return self.features.shape[0]

    @property
    def n_features(self) -> int:
        return self.features.shape[1]

    @functools.cached_property
    def behavior_matrix(self) -> markov.Matrix:
        """P°, the behaviour's transition matrix."""
        return self.edges.matrix(self.edges.probability)

    @functools.cached_property
    def discounted_target_matrix(self) -> markov.Matrix:
        """PΓ, the target's transition matrix with each edge's discount."""
        return self.edges.matrix(self.edges.target_probability * self.edges.discount)

    @functools.cached_property
    def expected_reward(self) -> np.ndarray:
        """r_π, the target's expected reward on leaving each state."""
        return self.edges.per_state(self.edges.target_probability * self.edges.reward)

    @functools.cached_property
    def visited(self) -> np.ndarray:
        """A mask of the states that the behaviour can reach from the start."""
        sources = np.ones(self.n_states, bool) if self.start is None else self.start > 0
        return markov.reachable(self.behavior_matrix, sources)

    @functools.cached_property
    def xi(self) -> np.ndarray:
        """ξ, the behaviour's stationary distribution."""
        xi = np.zeros(self.n_states)
        xi[self.visited] = stationary(markov.among(self.behavior_matrix, self.visited))
        xi.flags.writeable = False
        return xi

    @functools.cached_property
    def v(self) -> np.ndarray:
        """v_π = (I − PΓ)⁻¹ r_π, equation (2.2). It is NaN in unvisited states where it is undefined."""
        matrix = self.discounted_target_matrix
        defined = ~markov.reachable(matrix.T.tocsr(), self._endless)
        values = np.full(self.n_states, np.nan)
        values[defined] = markov.solve(markov.among(matrix, defined), self.expected_reward[defined])
        values.flags.writeable = False
        return values

    @functools.cached_property
    def _endless(self) -> np.ndarray:
        """A mask of the states from which the target never meets a discount below 1."""
        discounts = self.edges.per_state((self.edges.target > 0) & (self.edges.discount < 1)) > 0
        return ~markov.reachable(self.discounted_target_matrix.T.tocsr(), discounts)

    def with_features(self, features: Any) -> "Problem":
        """The same problem with other features, and no θ₀ of its own."""
        return dataclasses.replace(self, features=read_features(features, self.n_states), theta0=None)

    def independent(self) -> "Problem":
        """The same problem with each transition drawn afresh from ξ, to compare i.i.d. with Markov sampling.

        No step follows from the last, so an algorithm with traces is refused on it.
        """
        return dataclasses.replace(self, is_independent=True)

    def __repr__(self) -> str:
        edges = self.edges.take(self.visited[self.edges.state])
        unvisited = self.n_states - self.visited.sum()
        low, high = edges.discount.min(), edges.discount.max()
        facts = [
            f"{self.n_states} states" + (f" ({unvisited} never visited)" if unvisited else ""),
            *([f"{self.n_actions} actions"] if self.n_actions else []),
            f"{self.n_features} features",
            f"γ = {low:g}" if low == high else f"γ from {low:g} to {high:g}",
            "on-policy" if np.allclose(edges.rho, 1) else f"ρ up to {edges.rho.max():.4g}",
            *(["independent transitions"] if self.is_independent else []),
        ]
        return f"<{self.name}: {', '.join(facts)}>"

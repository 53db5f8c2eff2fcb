"""The transition table of a gymnasium environment, checked to be what its ``step`` does."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, SupportsFloat

import numpy as np
import scipy.special

from gtdjax.problems.edges import Edges
from gtdjax.problems.tables import Table

HARMLESS_WRAPPERS = (
    "TimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RenderCollection",
    "HumanRendering",
    "RecordVideo",
)
TRIAL_EPISODES = 1000
TRIAL_STEPS = 12
FALSE_ALARM = 1e-9


class Environment(Protocol):
    """As gymnasium's are."""

    def reset(self, *, seed: int | None = None) -> tuple[int, object]: ...

    def step(self, action: int, /) -> tuple[int, SupportsFloat, bool, bool, object]: ...


class Outcomes(NamedTuple):
    """The rows of an environment's ``P``, and the distribution of its first state."""

    name: str
    shape: tuple[int, int]
    state: np.ndarray
    action: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    start: np.ndarray

    def edges(self, pi: Table, mu: Table, discount: float) -> tuple[Edges, np.ndarray]:
        """One for each outcome, which so keeps its own reward, and the mask of those that end an episode."""
        behavior = mu.at(self.state, self.action)
        ones = np.ones(len(behavior))
        edges = Edges(
            state=self.state,
            action=self.action,
            next_state=self.next_state,
            probability=behavior * self.probability,
            behavior=behavior,
            target=pi.at(self.state, self.action),
            reward=self.reward,
            reward_std=0 * ones,
            discount=discount * ones,
        )
        kept = edges.probability > 0
        return edges.take(kept), self.terminated[kept]


def outcomes_of(env: Environment | str) -> Outcomes:
    env = _made(env) if isinstance(env, str) else env
    inner = getattr(env, "unwrapped", env)
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
        raise ValueError(f"env must publish a transition table P, as FrozenLake, CliffWalking and Taxi do; got {env}")
    _refuse_wrappers(env, inner)
    if getattr(inner, "fickle_passenger", False):
        raise ValueError("env has fickle_passenger=True, which its step applies outside its table P")
    name = getattr(getattr(env, "spec", None), "id", type(inner).__name__)
    outcomes = _read(name, inner.P, np.asarray(inner.initial_state_distrib, float))
    if hasattr(inner, "step") and hasattr(inner, "reset"):
        _compare(outcomes, *_trial(inner, outcomes))
    return outcomes


def _made(name: str) -> Environment:
    try:
        import gymnasium
    except ImportError:
        raise ValueError(f"making {name!r} needs gymnasium: pip install gymnasium") from None
    try:
        return gymnasium.make(name)
    except gymnasium.error.Error as error:
        raise ValueError(f"gymnasium cannot make {name!r}: {error}") from error


def _refuse_wrappers(env: object, inner: object) -> None:
    while env is not inner:
        kind = type(env)
        if kind.__name__ not in HARMLESS_WRAPPERS or not kind.__module__.startswith("gymnasium."):
            raise ValueError(
                f"env is wrapped in {kind.__name__}, which may change what step gives and is not in the table P; "
                "make the same change to env.unwrapped.P, in place of the wrapper"
            )
        env = env.env  # type: ignore[attr-defined]


def _read(name: str, table: Mapping[int, Mapping[int, Sequence[tuple]]], start: np.ndarray) -> Outcomes:
    shape = (len(table), len(table[0]))
    rows = np.array([(s, a, *each) for s in range(shape[0]) for a in range(shape[1]) for each in table[s][a]], float)
    state, action, probability, next_state, reward, terminated = rows.T
    state, action, next_state = (column.astype(np.int64) for column in (state, action, next_state))
    pairs = state * shape[1] + action
    sums = np.bincount(pairs, probability, shape[0] * shape[1])
    if (misses := ~(np.abs(sums - 1) < 3e-5)).any():
        where = "state {}, action {}".format(*divmod(np.argmax(misses), shape[1]))
        raise ValueError(f"the probabilities of env.P for {where} sum to {sums[misses][0]:.10g}, not to 1")
    if (endless := state[~np.isfinite(reward)]).size:
        raise ValueError(f"the rewards of env.P must be finite, but one in state {endless[0]} is not")
    return Outcomes(name, shape, state, action, probability, next_state, reward, terminated > 0, start)


def _trial(inner: Environment, outcomes: Outcomes) -> tuple[collections.Counter[tuple], collections.Counter[tuple]]:
    """How often a copy of the environment gives each step, and each first state."""
    table = inner.P  # type: ignore[attr-defined]
    env = copy.deepcopy(inner, {id(table): table})
    env.render_mode = None  # type: ignore[attr-defined]
    random = np.random.default_rng(0)
    goes_on = np.unique(outcomes.next_state[~outcomes.terminated & (outcomes.probability > 0)])
    steps: collections.Counter[tuple] = collections.Counter()
    firsts: collections.Counter[tuple] = collections.Counter()
    env.reset(seed=0)
    for episode, actions in enumerate(random.integers(outcomes.shape[1], size=(TRIAL_EPISODES, TRIAL_STEPS))):
        state = env.reset()[0]
        if not isinstance(state, int | np.integer):
            raise ValueError(f"env must observe the number of its state in the table P, but reset gives {state!r}")
        firsts[None, state] += 1
        # Random actions reach few states, so where it can be done, most episodes are moved elsewhere.
        if episode % 4 and goes_on.size and getattr(env, "s", None) == state:
            env.s = state = int(random.choice(goes_on))  # type: ignore[attr-defined]
        for action in actions.tolist():
            following, reward, terminated, truncated, _ = env.step(action)
            steps[(state, action), _outcome(following, float(reward), terminated)] += 1
            if terminated or truncated:
                break
            state = following
    return steps, firsts


def _outcome(next_state: int, reward: float, terminated: bool) -> tuple[int, float, bool]:
    return int(next_state), float(np.float32(reward)), bool(terminated)


def _compare(outcomes: Outcomes, steps: collections.Counter[tuple], firsts: collections.Counter[tuple]) -> None:
    """Refuse what the table does not have, and frequencies that a likelihood-ratio test tells from its own."""
    chances: dict[tuple, float] = collections.defaultdict(float, {(None, s): p for s, p in enumerate(outcomes.start)})
    for state, action, probability, *outcome in zip(*(column.tolist() for column in outcomes[2:8]), strict=True):
        chances[(state, action), _outcome(*outcome)] += probability
    seen = steps + firsts
    tries: collections.Counter[tuple | None] = collections.Counter()
    for (cause, outcome), count in seen.items():
        if not chances[cause, outcome] > 0:
            given = f"reset gives state {outcome}" if cause is None else f"(state, action) = {cause} gives {outcome}"
            raise ValueError(f"env does not follow its table P: {given}, which the table does not have")
        tries[cause] += count
    deviance = 2 * sum(count * np.log(count / (tries[key[0]] * chances[key])) for key, count in seen.items())
    freedom = sum(chance > 0 and key[0] in tries for key, chance in chances.items()) - len(tries)
    # With few tries of each action, the deviance is larger than its degrees of freedom, but not twice as large.
    if deviance > scipy.special.chdtri(2 * freedom + 1, FALSE_ALARM):
        raise ValueError("env does not follow its table P: its step gives the outcomes with other probabilities")

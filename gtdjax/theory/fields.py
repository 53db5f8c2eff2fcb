"""The mean field A, b, C of a state-trace process: exact where λ depends on the edge alone, else estimated."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gtdjax.problems import markov
from gtdjax.problems.problem import Problem
from gtdjax.rules.algorithm import MeanField
from gtdjax.rules.traces import Traces
from gtdjax.rules.transition import Transition
from gtdjax.theory import estimation
from gtdjax.theory.basis import Basis, basis, once_per_problem

DEFAULT_SAMPLES = 2**21
CACHED_NUMBERS = 2**23


@dataclasses.dataclass(frozen=True)
class Field:
    """The mean field for the orthonormal features of ``basis``.

    An estimated field has ``resamples``, each of which leaves out one batch of the data.
    """

    basis: Basis
    A: np.ndarray
    b: np.ndarray
    D: np.ndarray
    behavior_A: np.ndarray | None = None
    resamples: tuple["Field", ...] = ()
    leaves_span: bool = False

    @property
    def raw(self) -> MeanField:
        """The mean field for the problem's own features."""
        color = self.basis.color
        behavior_A = None if self.behavior_A is None else color.T @ self.behavior_A @ color
        return MeanField(
            color.T @ self.A @ color, color.T @ self.b, color.T @ color, color.T @ self.D @ color, behavior_A
        )

    @property
    def error_map(self) -> np.ndarray:
        """M with ‖M(θ, 1)‖² = 2J(θ), equation (2.4)."""
        return np.column_stack([self.A @ self.basis.color, self.b])


def standard_error(resampled: list[np.ndarray]) -> np.ndarray:
    """The jackknife's standard error of a quantity, from its value in each resample."""
    return np.sqrt(len(resampled) - 1) * np.std(resampled, axis=0)


def edge_lambdas(problem: Problem, traces: Traces) -> list[np.ndarray]:
    """λ on every edge, for each part of a trace whose rules depend on the edge alone."""
    edges, unread = problem.edges, np.zeros((1, 1))
    fields = (edges.reward, edges.discount, edges.rho, edges.next_state, edges.behavior, edges.target)
    transition = Transition(unread, unread, *fields, problem.interest[edges.next_state])  # type: ignore[arg-type]
    with jax.enable_x64():
        return [np.broadcast_to(rule(transition, unread, None), edges.state.shape) for rule in traces.rules]  # type: ignore[arg-type]


def part_masks(problem: Problem, traces: Traces) -> list[np.ndarray]:
    """The states that feed each part of the trace."""
    groups = traces.lam.groups if traces.is_composite else np.zeros(problem.n_states, int)
    return [groups == index for index in range(len(traces.rules))]


def whitened_features(problem: Problem) -> np.ndarray:
    return problem.features @ basis(problem).whiten.T


def field(problem: Problem, traces: Traces, samples: int = DEFAULT_SAMPLES, behavior: bool = False) -> Field:
    """The field of one setting of the traces. ``behavior`` asks for the behaviour policy's A too."""
    leaves, structure = jax.tree.flatten(traces)
    key, known = (structure, tuple(np.asarray(leaf).tobytes() for leaf in leaves), samples, behavior), _fields(problem)
    if (found := known.get(key)) is None:
        exact = traces.edge_only and traces.clip is None
        found = (
            _exact(problem, traces, problem.edges.target_probability) if exact else _estimated(problem, traces, samples)
        )
        if behavior:
            found = _with_behavior(found, _exact(problem, traces, problem.edges.probability).A)
        if len(known) * problem.n_features**2 > CACHED_NUMBERS or len(known) > 4096:
            known.clear()
        known[key] = found
    return found


@once_per_problem
def _fields(problem: Problem) -> dict[Any, Field]:
    return {}


def _with_behavior(found: Field, behavior_A: np.ndarray) -> Field:
    resamples = tuple(_with_behavior(resample, behavior_A) for resample in found.resamples)
    return dataclasses.replace(found, behavior_A=behavior_A, resamples=resamples)


def _exact(problem: Problem, traces: Traces, probability: np.ndarray) -> Field:
    # With K = Σ Pγλ, the rows E[e·1{S = s}] form (I − Kᵀ)⁻¹ΞΦ; compare (2.19) and (3.71).
    edges, features = problem.edges, whitened_features(problem)
    discounted = probability * edges.discount * problem.visited[edges.state]
    weighted_traces, D = np.zeros_like(features), np.zeros((features.shape[1],) * 2)
    for lam, members in zip(edge_lambdas(problem, traces), part_masks(problem, traces), strict=True):
        arrivals = (members * _arrival_weights(problem, traces, lam))[:, None] * features
        part = markov.solve(edges.matrix(discounted * lam).T.tocsr(), arrivals)
        weighted_traces += part
        D += part.T @ (edges.matrix(discounted * (1 - lam)) @ features)
    differences = edges.matrix(discounted) @ features - features
    return Field(basis(problem), weighted_traces.T @ differences, weighted_traces.T @ problem.expected_reward, D)


def _arrival_weights(problem: Problem, traces: Traces, lam: np.ndarray) -> np.ndarray:
    """E[M·1{S = s}], which is ξ without emphasis."""
    if traces.emphasis is None:
        return problem.xi
    edges, interest = problem.edges, problem.xi * problem.interest
    carried = edges.target_probability * traces.emphasis.discount(edges.discount) * problem.visited[edges.state]
    followon = markov.solve(edges.matrix(carried).T.tocsr(), interest)
    return interest + followon @ edges.matrix(carried * (1 - lam))


def _estimated(problem: Problem, traces: Traces, samples: int) -> Field:
    # Only what the trace adds to φ(S) is estimated, and the step that follows S is averaged exactly.
    features, own = whitened_features(problem), basis(problem)
    outlook = np.column_stack([problem.discounted_target_matrix @ features - features, problem.expected_reward])
    one_step = (problem.xi[:, None] * features).T @ outlook
    additions, corrections = estimation.batch_means(problem, traces, outlook, samples)

    def from_means(addition: np.ndarray, correction: np.ndarray) -> Field:
        total = one_step + own.whiten @ addition
        A, plain = total[:, :-1], traces.clip is None and traces.emphasis is None
        return Field(own, A, total[:, -1], A + np.eye(len(A)) if plain else own.whiten @ correction @ own.whiten.T)

    resamples = tuple(
        from_means(*(np.delete(means, batch, 0).mean(0) for means in (additions, corrections)))
        for batch in range(len(additions))
    )
    mean = additions.mean(0)
    leaves_span = bool(np.linalg.norm(own.null @ mean) > 1e-9 * (np.linalg.norm(mean) + own.scales[0]))
    return dataclasses.replace(from_means(mean, corrections.mean(0)), resamples=resamples, leaves_span=leaves_span)

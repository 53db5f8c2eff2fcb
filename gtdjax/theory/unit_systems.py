"""The Markov jump linear system of a rule at λ = 0 and unit stepsizes, read off its directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtdjax.problems.problem import Problem
from gtdjax.rules.primitives import add_terms
from gtdjax.rules.traces import Sample, Traces
from gtdjax.rules.transition import Transition
from gtdjax.theory import edge_traces, penalties
from gtdjax.theory.basis import Basis, basis
from gtdjax.theory.forms import ITERATES, Form, not_covered
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.host import on_host
from gtdjax.theory.jump_systems import Chain, JumpSystem
from gtdjax.theory.subject import Aim

MAX_STATES = 3000
MAX_UNKNOWNS = 4_000_000
MAX_EDGE_NUMBERS = 50_000_000

VARYING = {*ITERATES, "reward"}


class _Response(NamedTuple):
    """One iterate's direction on each edge, at each probe.

    The probes are each unit θ and each unit x, then the mean reward, and then its noise. The terms whose vector is
    fixed give ``numbers`` (edge, probe) and ``vectors`` (edge, d). The others are summed in ``rest`` (edge, probe, d),
    which has a single edge if it is the same on all.
    """

    numbers: list[np.ndarray]
    vectors: list[np.ndarray]
    rest: np.ndarray


def unit_system(problem: Problem, aim: Aim, has_x: bool) -> JumpSystem:
    """On the span of the features."""
    form, ridge = _checked(problem, aim)
    edges = problem.every_edge.leaving(problem.visited).whole()
    own = basis(problem)
    rank = len(own.span)
    size = problem.n_features
    blocks = 1 + has_x
    axes = np.vstack([own.span, own.null])
    responses = _responses(
        aim.traces, form, axes, edges.state, edge_traces.transitions(problem, edges), edges.reward_std
    )
    inside = np.concatenate([block * size + np.arange(rank) for block in range(blocks)])
    outside = np.setdiff1d(np.arange(blocks * size), inside)
    keep = np.zeros(blocks * rank)
    u = []
    coefficients = []
    for block, response in enumerate(responses[:blocks]):
        rows = slice(block * rank, (block + 1) * rank)
        growth, terms = _rank_one_terms(response, own, block)
        keep[rows] = growth - (0 if block else ridge)
        for numbers, vector in terms:
            if _leaks(numbers[:, outside], numbers) or _leaks(vector @ own.null.T, vector):
                raise not_covered(form.name, "the features are dependent, and its directions do not keep to their span")
            u.append(np.zeros((len(edges.state), blocks * rank)))
            u[-1][:, rows] = vector @ own.span.T
            coefficients.append(np.broadcast_to(numbers, (len(edges.state), numbers.shape[1])))
    if not u:
        raise not_covered(form.name, "its directions do not depend on the transition")
    values = np.stack(coefficients, 1)
    numbering = np.cumsum(problem.visited) - 1
    chain = Chain(numbering[edges.state], numbering[edges.next_state], edges.probability, problem.xi[problem.visited])
    if problem.is_independent:
        # Every edge then leaves one and the same state, and leads back to it.
        nowhere = np.zeros_like(edges.state)
        chain = Chain(nowhere, nowhere, problem.xi[edges.state] * edges.probability, np.ones(1))
    slopes = np.ascontiguousarray(values[..., inside])
    return JumpSystem(chain, keep, np.stack(u, 1), slopes, values[..., -2], values[..., -1])


def _checked(problem: Problem, aim: Aim) -> tuple[Form, float]:
    """The form, and the weight of the ridge."""
    assert aim.form is not None
    if not edge_traces.is_memoryless(problem, aim.traces):
        raise NotCovered("the exact moments hold for lam = 0 only; use gaussian_moments or gtdjax.limits.study")
    if (ridge := penalties.ridge_weight(aim.regularizer)) is None:
        raise NotCovered("the exact moments need a linear update, so regularizer must be Ridge; use gaussian_moments")
    if not (degree := aim.form.trace.degree_in(*VARYING)).affine:
        raise NotCovered(
            f"the exact moments need directions that are affine in θ, x and the reward together, and those of "
            f"{aim.name} are not, because of {degree.cause}; use gtdjax.limits.study"
        )
    states = int(problem.visited.sum())
    size = 2 * len(basis(problem).span)
    expanded = any(_is_expanded(aim.form, term) for terms in aim.form.trace.sources for term in terms)
    edge_numbers = len(problem.every_edge.leaving(problem.visited)) * size ** (1 + expanded)
    if states > MAX_STATES or states * size**2 > MAX_UNKNOWNS or edge_numbers > MAX_EDGE_NUMBERS:
        raise NotCovered(
            f"the exact moments take up to {MAX_STATES:,} states, {MAX_UNKNOWNS:,} for states × (2d)² and "
            f"{MAX_EDGE_NUMBERS:,} for transitions × {'(2d)²' if expanded else '2d'}; "
            "use gaussian_moments or gtdjax.limits.study"
        )
    return aim.form, ridge


def _has_fixed_vector(form: Form, sources: tuple[frozenset[int], frozenset[int]]) -> bool:
    return not form.trace.names_read(sources[1]) & VARYING


def _is_expanded(form: Form, sources: tuple[frozenset[int], frozenset[int]]) -> bool:
    """Whether a term needs a whole matrix on every edge."""
    return not _has_fixed_vector(form, sources) and bool(form.trace.names_read(sources) - set(ITERATES))


@on_host
def _responses(
    traces: Traces, form: Form, axes: Array, states: Array, transitions: Transition, reward_std: Array
) -> list[_Response]:
    size = len(axes)
    probes = jnp.eye(2 * size + 3)
    thetas = probes[:, :size] @ axes
    xs = probes[:, size : 2 * size] @ axes
    sources = form.trace.sources

    def at_probe(z: Sample, theta: Array, x: Array, reward: Array) -> list[_Response]:
        responses = []
        for terms, reads in zip(form.terms(z._replace(reward=reward), theta, x), sources, strict=True):
            is_fixed = [_has_fixed_vector(form, each) for each in reads]
            fixed = [term for term, flag in zip(terms, is_fixed, strict=True) if flag]
            rest = add_terms(jnp.zeros(size), [term for term, flag in zip(terms, is_fixed, strict=True) if not flag])
            responses.append(_Response._make(([jnp.asarray(c, float) for c, _ in fixed], [v for _, v in fixed], rest)))
        return responses

    def on_edge(state: Array, transition: Transition, noise: Array) -> list[_Response]:
        _, z = traces.step(traces.init(transition.features, state, 1.0), transition)
        rewards = z.reward * probes[:, -3] + noise * probes[:, -2]
        over_probes = jax.vmap(at_probe, (None, 0, 0, 0), [_Response._make((0, None, 0))] * 2)
        return over_probes(z, thetas, xs, rewards)

    expanded = [any(_is_expanded(form, term) for term in terms) for terms in sources]
    axes_out = [_Response._make((0, 0, 0 if flag else None)) for flag in expanded]
    responses = jax.vmap(on_edge, out_axes=axes_out)(states, transitions, reward_std)

    def from_origin(values: Array | np.ndarray) -> Array:
        """The last probe is the origin, which belongs to the mean reward's response and to no other."""
        return jnp.subtract(values[:, :-1], values[:, -1:]).at[:, -2].set(values[:, -3])

    return [
        _Response._make(
            (list(map(from_origin, each.numbers)), each.vectors, from_origin(each.rest if flag else each.rest[None]))
        )
        for each, flag in zip(responses, expanded, strict=True)
    ]


def _rank_one_terms(response: _Response, own: Basis, block: int) -> tuple[float, list[tuple[np.ndarray, np.ndarray]]]:
    """A multiple of the iterate itself, such as TDRC's −κx, and (numbers, vector) terms for all else."""
    axes = np.vstack([own.span, own.null])
    size = len(axes)
    rest = response.rest @ axes.T
    # Outside the span, if anywhere, the multiple stands alone.
    growth = float(rest[0, (block + 1) * size - 1, -1]) if len(own.null) or len(rest) == 1 else 0.0
    growth = 0.0 if not _leaks(np.array(growth), rest) else growth
    left = rest - growth * np.eye(rest.shape[1], size, -block * size)
    columns = [(left[..., index], axes[index][None]) for index in range(size) if _leaks(left[..., index], rest)]
    return growth, [*zip(response.numbers, response.vectors, strict=True), *columns]


def _leaks(part: np.ndarray, whole: np.ndarray) -> bool:
    """Whether ``part`` is more than the rounding in ``whole``."""
    return bool(np.abs(part).max(initial=0) > 1e-12 * np.abs(whole).max(initial=0))

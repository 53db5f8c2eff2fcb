"""``stationary_moments``: the exact constant-stepsize mean and covariance at λ = 0."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import xarray as xr

from gtdjax.core.sweeps import select
from gtdjax.problems.problem import Problem
from gtdjax.rules.linear import LinearAlgorithm
from gtdjax.rules.transition import Transition
from gtdjax.theory import penalties
from gtdjax.theory.basis import basis
from gtdjax.theory.fields import edge_lambdas
from gtdjax.theory.jump_systems import Chain, JumpSystem
from gtdjax.theory.linearisation import constant_stepsizes
from gtdjax.theory.paths import labelled
from gtdjax.theory.solution import Solution, bound_evaluator

MAX_STATES = 3000
MAX_UNKNOWNS = 4_000_000
MAX_EDGE_NUMBERS = 50_000_000


def stationary_moments(problem: Any, algorithm: Any, *, seeds: Any = None) -> xr.Dataset:
    """The exact stationary moments for constant stepsizes, λ = 0 and no projection, with no simulation.

    (θ, x) then follows a Markov jump linear system. Its second moments obey a linear recursion, whose
    ``spectral_radius`` is below 1 exactly where it is mean-square stable. ``theta_mean``, ``theta_cov``,
    ``x_mean`` and ``bias`` (from the optimal set) are ``inf`` elsewhere.
    The part of θ₀ that dependent features freeze is kept.

    >>> import gtdjax as gj
    >>> exact = stationary_moments(gj.problems.two_state(), gj.GTDb(0.01, eta=4))
    >>> round(exact.theta_mean.item(), 7), round(exact.theta_cov.item(), 7)
    (-1.9740706, 0.0487843)
    """
    instances, algorithm = bound_evaluator(problem, algorithm, seeds)
    constant_stepsizes(algorithm, "stationary_moments")
    _refuse_nonlinear(algorithm)
    sweep, shared = instances.sweep(algorithm), instances.sweep(algorithm.limit_settings())
    results = []
    unit_systems: dict[Any, Any] = {}
    for cell in sweep.cells():
        instance, one, key = instances.at(cell), select(algorithm, cell), tuple(cell[dim] for dim in shared.dims)
        if key not in unit_systems:
            unit_systems = {key: _unit_system(instance, one.limit_settings())} | (
                unit_systems if shared.size < 8 else {}
            )
        results.append(_moments(instance, one, unit_systems[key]))
    dims = {
        "theta_mean": ["feature"],
        "theta_cov": ["feature", "feature2"],
        "x_mean": ["feature"],
        "spectral_radius": [],
    }
    variables = {
        name: sweep.stack(values, *dims[name]) for name, values in zip(dims, zip(*results, strict=True), strict=True)
    }
    mean, stable = variables["theta_mean"], variables["spectral_radius"] < 1
    with np.errstate(invalid="ignore"):
        bias = (mean - Solution(instances, algorithm).unbiased.project(mean)).where(stable, np.inf)
    return labelled(variables | {"bias": bias, "stable": stable}, algorithm, sweep)


def _refuse_nonlinear(algorithm: Any) -> None:
    for name in ("theta_radius", "x_radius", "mirror"):
        if getattr(algorithm, name, None) is not None:
            raise ValueError(
                f"stationary_moments needs a linear update, but {name} is set; leave it out, "
                "or use gtdjax.limits.study for the constrained algorithm"
            )
    has_memory = algorithm.traces.emphasis is not None
    if has_memory or (type(algorithm).update is not LinearAlgorithm.update and not algorithm.uses_behavior_trace):
        raise ValueError(
            f"stationary_moments does not cover {type(algorithm).__name__}, whose update depends on more than "
            "one transition; use gaussian_moments or gtdjax.limits.study"
        )


def _unit_system(problem: Problem, algorithm: Any) -> JumpSystem:
    """The system for unit stepsizes, on the span of the features, read off the update rule itself."""
    used = problem.visited[problem.edges.state]
    edges, span = problem.edges.take(used), basis(problem).span
    carried = (lam[used] * edges.discount * edges.rho for lam in edge_lambdas(problem, algorithm.traces))
    if not algorithm.traces.edge_only or any(factor.any() for factor in carried):
        raise ValueError("stationary_moments is exact for lam = 0 only; use gaussian_moments or gtdjax.limits.study")
    if penalties.ridge_weight(algorithm.regularizer) is None:
        raise ValueError("stationary_moments needs a linear update, so regularizer must be Ridge; use gaussian_moments")
    states, size = int(problem.visited.sum()), 2 * len(span)
    if states > MAX_STATES or states * size**2 > MAX_UNKNOWNS or len(edges.state) * size > MAX_EDGE_NUMBERS:
        raise ValueError(
            f"stationary_moments handles up to {MAX_STATES:,} states, {MAX_UNKNOWNS:,} for states × (2d)² and "
            f"{MAX_EDGE_NUMBERS:,} for transitions × 2d; use gaussian_moments or gtdjax.limits.study"
        )
    scalars = (edges.reward_std, edges.discount, edges.rho, edges.next_state, edges.behavior, edges.target)
    phi, next_phi = problem.features[edges.state].T, problem.features[edges.next_state].T
    directions = _terms(algorithm, span, edges.state, edges.reward, Transition(phi, next_phi, *scalars))
    blocks = [terms for terms in directions if terms]
    frame = scipy.linalg.block_diag(*[span] * len(blocks))
    keep, u, coefficients = np.zeros(len(frame)), [], []
    for block, terms in enumerate(blocks):
        rows = slice(block * len(span), (block + 1) * len(span))
        for coefficient, vector in terms:
            if vector.shape[-1] > 1:
                # A multiple of the iterate itself, such as a ridge term.
                if coefficient.size > 1:
                    raise ValueError(f"stationary_moments does not cover this form of {type(algorithm).__name__}")
                keep[rows] += coefficient.item() * span[0] @ vector[:, 0, rows.start]
                continue
            u.append(np.zeros((len(edges.state), len(frame))))
            u[-1][:, rows] = (span @ vector[..., 0]).T
            coefficients.append(np.broadcast_to(coefficient, (len(edges.state), size + 2)))
    values, numbering = np.stack(coefficients, 1), np.cumsum(problem.visited) - 1
    chain = Chain(numbering[edges.state], numbering[edges.next_state], edges.probability, problem.xi[problem.visited])
    return JumpSystem(chain, keep, np.stack(u, 1), values[..., : len(frame)].copy(), values[..., -2], values[..., -1])


@penalties.on_host
def _terms(algorithm: Any, span: Any, state: Any, reward: Any, noisy: Transition) -> list[Any]:
    """The rule's terms in the lanes (edge, probe). The probes are the unit θ and x, then the reward and its noise."""
    probes = jnp.eye(2 * len(span) + 2)
    transition = Transition(*(jnp.asarray(field)[..., None] for field in noisy[:-1]))
    transition = transition._replace(reward=reward[:, None] * probes[-2] + transition.reward * probes[-1])
    traces = algorithm.traces.init(transition.features, state[:, None], 1.0)
    theta, x = ((span.T @ half)[:, None] for half in jnp.split(probes[:-2], 2))
    at = algorithm.start(transition.features, traces, jnp.zeros((1, 1), int))._replace(theta=theta, x=x)
    z, ridge = algorithm.traces.step(traces, transition)[1], algorithm.regularizer
    shrink = [] if ridge is None else [(-ridge.gradient(jnp.ones(1))[0], theta)]
    return [[*algorithm.theta_direction(z, at), *shrink], algorithm.x_direction(z, at)]


def _moments(problem: Problem, algorithm: Any, unit: JumpSystem) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    own, size = basis(problem), problem.n_features
    rank, stepsizes = len(own.span), constant_stepsizes(algorithm, "stationary_moments")
    rates = np.repeat([rate for rate in stepsizes if rate is not None], rank)
    system = dataclasses.replace(unit, keep=1 + rates * unit.keep, u=unit.u * rates)
    # Outside the span an iterate only shrinks, or stays as it began.
    outside = [keep for keep in system.keep[::rank] if keep != 1 and len(own.null)]
    radius = max([system.spectral_radius() if rates.all() else 1.0, *np.square(outside)])
    if not radius < 1:
        return np.full(size, np.inf), np.full((size, size), np.inf), np.full(size, np.inf), radius
    mean, covariance = system.stationary()
    means = [np.zeros(size), np.zeros(size)]
    for block, first in enumerate((algorithm.theta0, getattr(algorithm, "x0", None))[: len(rates) // rank]):
        means[block] = mean[block * rank : (block + 1) * rank] @ own.span
        if first is not None and system.keep[block * rank] == 1:
            means[block] += own.null @ first @ own.null
    return means[0], own.span.T @ covariance[:rank, :rank] @ own.span, means[1], radius

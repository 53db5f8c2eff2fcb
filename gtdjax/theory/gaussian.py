"""``gaussian_moments``: the small-stepsize Gaussian prediction, for any λ."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import xarray as xr
from jax import Array

from gtdjax.core.parts import Part
from gtdjax.core.sweeps import select
from gtdjax.problems import markov
from gtdjax.problems.problem import Problem
from gtdjax.rules.iterates import Iterates
from gtdjax.rules.learner import Learner
from gtdjax.rules.primitives import add_terms
from gtdjax.rules.traces import Sample
from gtdjax.theory import estimation, tails
from gtdjax.theory.dynamics import Dynamics
from gtdjax.theory.fields import Field, edge_lambdas
from gtdjax.theory.forms import Form
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.limit_sets import LimitSet
from gtdjax.theory.linearisation import Linearisation, linearise
from gtdjax.theory.solution import Solution
from gtdjax.theory.subject import Aim, Problems, Seeds, Subject, first_values


class _Noise(NamedTuple):
    """Ω, and its relative standard error."""

    covariance: np.ndarray
    relative_se: float


def gaussian_moments(problem: Problems, algorithm: Learner, *, seeds: Seeds = None) -> xr.Dataset:
    """The stationary law of θ to first order in the stepsizes, at a limit inside the constraints.

    ``theta_mean`` is the limit reached from θ₀, without the first-order bias. ``theta_cov`` solves the Lyapunov
    equation ΛFΣ + ΣFᵀΛ + ΛΩΛ = 0, with Λ the stepsizes, F the Jacobian of the mean update and Ω the long-run
    covariance of the update. Ω is exact for one unclipped, edge-dependent λ with no regulariser. Otherwise it is
    estimated, to the relative standard error ``relative_se``. Both moments are ``inf`` where F is unstable.
    """
    subject = Subject.of(problem, algorithm, seeds)
    subject.constant_stepsizes("gaussian_moments")
    if subject.description.iterates.theta.mirror is not None:
        raise NotCovered("gaussian_moments does not cover a mirror; use gtdjax.limits.study")
    solution = Solution(subject)
    shared = subject.sweep_of(subject.aim)
    known = {}
    results = []
    for cell in subject.sweep.cells():
        iterates = select(subject.description.iterates, cell)
        limit = solution.set_at(cell)
        key = tuple(cell[dim] for dim in shared.dims)
        if key not in known:
            theory = (solution.field_at(cell), solution.dynamics_at(cell), limit)
            known[key] = _ingredients(subject.instances.at(cell), select(subject.aim, cell), iterates, *theory)
        linear, noise = known[key]
        first = first_values(iterates.theta.first, len(limit.theta))
        alpha, beta = subject.stepsizes_at(cell, "gaussian_moments")
        results.append((*_moments(linear, noise, limit, first, alpha, beta), noise.relative_se))
    means, covariances, errors = zip(*results, strict=True)
    return subject.labelled(
        {
            "theta_mean": subject.sweep.stack(means, "feature"),
            "theta_cov": subject.sweep.stack(covariances, "feature", "feature2"),
            "relative_se": subject.sweep.stack(errors),
        }
    )


def _moments(
    linear: Linearisation, noise: _Noise, limit: LimitSet, theta0: np.ndarray, alpha: float, beta: float | None
) -> tuple[np.ndarray, np.ndarray]:
    size = len(limit.theta)
    rates = linear.rates(alpha, beta)
    if not (rates.all() and linear.slowest_rate(alpha, beta) > 0):
        return np.full(size, np.inf), np.full((size, size), np.inf)
    forcing = rates[:, None] * (linear.frame @ noise.covariance @ linear.frame.T) * rates
    spread = scipy.linalg.solve_continuous_lyapunov(rates[:, None] * linear.jacobian, -forcing)
    frozen = limit.null @ theta0 @ limit.null
    return limit.theta + frozen, linear.frame[:, :size].T @ spread @ linear.frame[:, :size]


def _ingredients(
    problem: Problem, aim: Aim, iterates: Iterates, field: Field, dynamics: Dynamics, limit: LimitSet
) -> tuple[Linearisation, _Noise]:
    traces = aim.traces
    index = np.inf if traces.clip is not None else tails.tail_index(problem, traces)
    if index is not None and index <= 2:
        raise NotCovered(
            f"the traces have infinite variance (tail index {index:.6g}), so the limit is not Gaussian; "
            "lower lam, bound the traces with Scaled or trace_clip, or use gtdjax.limits.study"
        )
    linear = linearise(iterates, dynamics, limit)
    if linear.binding:
        raise NotCovered("a constraint binds at the limit, so the law is not Gaussian; use gtdjax.limits.study")
    if not dynamics.rests_at_td_solution and len(limit.null) > len(field.basis.null):
        raise NotCovered(f"{aim.name} has many points of rest, along which it may wander; use gtdjax.limits.study")
    A, b, *_ = field.raw
    at_td_solution = aim.regularizer is None and np.linalg.norm(A @ limit.theta + b) <= 1e-9 * np.linalg.norm(b)
    one_plain_trace = traces.has_closed_form and traces.emphasis is None and not traces.is_composite
    if dynamics.shares is not None and at_td_solution and one_plain_trace:
        # With x* = 0, all the noise comes from eδ.
        noise = _td_noise(problem, edge_lambdas(problem, traces)[0], limit.theta)
        return linear, _Noise(np.kron(np.outer(dynamics.shares, dynamics.shares), noise), 0.0)
    assert aim.form is not None
    sums, steps = estimation.long_sums(problem, traces, _AtTheLimit(aim.form, limit.theta, limit.x))
    return linear, _Noise(np.atleast_2d(np.cov(sums)) / steps, float(np.sqrt(2 / (sums.shape[1] - 1))))


def _td_noise(problem: Problem, lam: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Σₖ Cov(e₀δ₀, eₖδₖ) over all lags, at a θ where the mean of eδ is zero."""
    edges, phi, xi = problem.edges, problem.features, problem.xi
    chance, values = edges.probability * problem.visited[edges.state], phi @ theta
    carry = lam * edges.discount * edges.rho
    delta = edges.rho * (edges.reward + edges.discount * values[edges.next_state] - values[edges.state])
    K, arriving = edges.matrix(chance * carry), xi[:, None] * phi
    first_moments = markov.solve(K.T.tocsr(), arriving)
    # Given (S, e), the sum of all later eδ has mean (e − φ(S))·ahead(S) + potential(S).
    ahead = markov.solve(K, edges.per_state(chance * delta))
    away = np.arange(problem.n_states) != np.argmax(xi)
    potential = markov.solve(edges.matrix(chance * away[edges.next_state]), phi * ahead[:, None])
    # E[eeᵀ·1{S = s}] enters through one weight for each state, so its recursion is solved backwards.
    weights = delta**2 + (edges.rho * edges.reward_std) ** 2 + 2 * delta * carry * ahead[edges.next_state]
    influence = markov.solve(edges.matrix(chance * carry**2), edges.per_state(chance * weights))[:, None]
    half = (influence * phi).T @ (first_moments - arriving / 2) + (
        edges.matrix(chance * delta) @ potential
    ).T @ first_moments
    return half + half.T


class _AtTheLimit(Part):
    """The directions of θ and x, joined, with the iterates held still."""

    form: Form
    theta: np.ndarray
    x: np.ndarray

    def keep(self, z: Sample, state: Array) -> Array:
        directions = self.form.terms(z, jnp.asarray(self.theta), jnp.asarray(self.x))
        return jnp.concatenate([add_terms(jnp.zeros_like(z.phi), terms) for terms in directions])

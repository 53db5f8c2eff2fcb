"""``gaussian_moments``: the small-stepsize Gaussian prediction, for any λ."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import xarray as xr
from jax import Array

from gtdjax.core.sweeps import select
from gtdjax.problems import markov
from gtdjax.problems.problem import Problem
from gtdjax.rules.transition import Transition
from gtdjax.theory import estimation, tails
from gtdjax.theory.fields import Field, edge_lambdas
from gtdjax.theory.limit_sets import Dynamics, LimitSet
from gtdjax.theory.linearisation import constant_stepsizes, linearise
from gtdjax.theory.paths import labelled
from gtdjax.theory.solution import Solution, bound_evaluator


def gaussian_moments(problem: Any, algorithm: Any, *, seeds: Any = None) -> xr.Dataset:
    """The stationary law of θ to first order in the stepsizes, at a limit inside the constraints.

    ``theta_mean`` is the limit reached from θ₀, without the first-order bias. ``theta_cov`` solves the Lyapunov
    equation ΛFΣ + ΣFᵀΛ + ΛΩΛ = 0, with Λ the stepsizes, F the Jacobian of the mean update and Ω the long-run
    covariance of the update. Ω is exact for one unclipped, edge-dependent λ with no regulariser. Otherwise it is
    estimated, to the relative standard error ``relative_se``. Both moments are ``inf`` where F is unstable.
    """
    instances, algorithm = bound_evaluator(problem, algorithm, seeds)
    constant_stepsizes(algorithm, "gaussian_moments")
    if algorithm.mirror is not None:
        raise ValueError("gaussian_moments does not cover a mirror; use gtdjax.limits.study")
    solution, sweep = Solution(instances, algorithm), instances.sweep(algorithm)
    shared, known, results = instances.sweep(algorithm.limit_settings()), {}, []
    for cell in sweep.cells():
        one, limit, key = select(algorithm, cell), solution.set_at(cell), tuple(cell[dim] for dim in shared.dims)
        if key not in known:
            known[key] = _ingredients(instances.at(cell), one.limit_settings(), solution.field_at(cell), limit)
        linear, noise, error = known[key]
        alpha, beta = constant_stepsizes(one, "gaussian_moments")
        size, rates = len(limit.theta), linear.rates(alpha, beta)
        if not (rates.all() and linear.slowest_rate(alpha, beta) > 0):
            results.append((np.full(size, np.inf), np.full((size, size), np.inf), error))
            continue
        forcing = rates[:, None] * (linear.frame @ noise @ linear.frame.T) * rates
        spread = scipy.linalg.solve_continuous_lyapunov(rates[:, None] * linear.jacobian, -forcing)
        frozen = 0 if one.theta0 is None else limit.null @ one.theta0 @ limit.null
        results.append((limit.theta + frozen, linear.frame[:, :size].T @ spread @ linear.frame[:, :size], error))
    means, covariances, errors = zip(*results, strict=True)
    variables = {
        "theta_mean": sweep.stack(means, "feature"),
        "theta_cov": sweep.stack(covariances, "feature", "feature2"),
    }
    return labelled(variables | {"relative_se": sweep.stack(errors)}, algorithm, sweep)


def _ingredients(problem: Problem, algorithm: Any, field: Field, limit: LimitSet) -> tuple[Any, np.ndarray, float]:
    traces = algorithm.traces
    index = np.inf if traces.clip is not None else tails.tail_index(problem, traces)
    if index is not None and index <= 2:
        raise ValueError(
            f"the traces have infinite variance (tail index {index:.6g}), so the limit is not Gaussian; "
            "lower lam, bound the traces with Scaled or trace_clip, or use gtdjax.limits.study"
        )
    linear, dynamics = linearise(algorithm, field, limit), Dynamics.of(algorithm, field)
    if linear.binding:
        raise ValueError("a constraint binds at the limit, so the law is not Gaussian; use gtdjax.limits.study")
    residual = np.linalg.norm(dynamics.A @ limit.theta + dynamics.b)
    simple = traces.edge_only and traces.clip is None and traces.emphasis is None and not traces.is_composite
    if simple and algorithm.regularizer is None and residual <= 1e-9 * np.linalg.norm(dynamics.b):
        # With x* = 0, all the noise comes from eδ.
        gain = np.vstack([dynamics.P, np.eye(len(dynamics.P))])
        return linear, gain @ _td_noise(problem, edge_lambdas(problem, traces)[0], limit.theta) @ gain.T, 0.0
    sums, steps = estimation.long_sums(problem, _Frozen(algorithm, limit.theta, limit.x))
    return linear, np.atleast_2d(np.cov(sums)) / steps, float(np.sqrt(2 / (sums.shape[1] - 1)))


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


class _Frozen(NamedTuple):
    """An algorithm held at given iterates, whose state also sums its directions."""

    algorithm: Any
    theta: Any
    x: Any

    def init(self, features: Array, state: Array, interest: Array) -> Any:
        first = self.algorithm.init(features, state, interest)._replace(theta=self.theta, x=self.x)
        return first, jnp.zeros((2 * len(features), 1))

    def step(self, state: Any, transition: Transition) -> Any:
        held, sums = state
        traces, z = self.algorithm.traces.step(held.traces, transition)
        directions = (self.algorithm.theta_direction(z, held), self.algorithm.x_direction(z, held))
        added = jnp.concatenate([sum((c * v for c, v in terms), jnp.zeros_like(z.phi)) for terms in directions])
        return held._replace(traces=traces, extra=self.algorithm.update(held, z).extra), sums + added

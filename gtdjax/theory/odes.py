"""Projected ODEs, integrated in the time that a run's stepsizes keep."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from scipy.integrate import LSODA, cumulative_trapezoid

from gtdjax.theory.gaps import NotCovered

STIFFNESS = 1e5
"""How much faster than the dynamics a boundary acts. A path is off by about its inverse as it meets one."""

OVERFLOW = 1e150

STEPS_PER_SOLVER = 2000
"""Once a path has left a boundary, LSODA can keep the tiny steps that it took there. A new one does not."""


def reflect(velocity: np.ndarray, excess: float, normal: np.ndarray, pace: float) -> np.ndarray:
    """``velocity`` with the boundary reflection term of the set {excess ≤ 0}, whose outward gradient is ``normal``.

    The reflection sets in over a thin layer, which keeps the right-hand side continuous for the solver.
    """
    outward = velocity @ normal + STIFFNESS * pace * excess
    return velocity - outward / (normal @ normal) * normal if outward > 0 and normal.any() else velocity


def sample_counts(steps: int) -> np.ndarray:
    """Steps at which to sample a schedule, closely enough to sum it."""
    marks = np.concatenate([np.geomspace(1, steps + 1, 4000) - 1, np.linspace(0, steps, 4000)])
    return np.unique(marks.round().astype(np.int64))


def elapsed(rates: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Σ_{i<n} rateᵢ at each n of ``counts``."""
    return cumulative_trapezoid(rates, counts, initial=0) + (rates[0] - rates) / 2


def integrate(
    velocity: Callable[[float, np.ndarray], np.ndarray], start: np.ndarray, times: np.ndarray, tolerance: float = 1e-10
) -> np.ndarray:
    """The solution at ascending ``times``. It is ``inf`` once it has overflowed."""
    path = np.full((len(times), len(start)), np.inf)
    done = np.searchsorted(times, 0, "right")
    path[:done] = start
    solver_from = functools.partial(LSODA, velocity, t_bound=times[-1], rtol=tolerance, atol=tolerance / 100)
    solver = solver_from(0, start)
    for count in itertools.count(1):
        if done == len(times) or not np.abs(solver.y).max() <= OVERFLOW:
            break
        if count % STEPS_PER_SOLVER == 0:
            solver = solver_from(solver.t, solver.y.copy())
        if failure := solver.step():
            raise NotCovered(f"the mean ODE could not be integrated ({failure}); try kind='discrete'")
        if (reached := np.searchsorted(times, solver.t, "right")) > done:
            path[done:reached] = solver.dense_output()(times[done:reached]).T
            done = reached
    return path

"""Projected ODEs, integrated in the time that a run's stepsizes keep."""

from collections.abc import Callable

import numpy as np
from scipy.integrate import cumulative_trapezoid, solve_ivp

from gtdjax.theory.gaps import NotCovered

STIFFNESS = 1e5
"""How much faster than the dynamics a boundary acts. A path is off by about its inverse as it meets one."""

OVERFLOW = 1e150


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

    def overflows(time: float, point: np.ndarray) -> float:
        return float(np.abs(point).max()) - OVERFLOW

    overflows.terminal = True  # type: ignore[attr-defined]
    distinct, positions = np.unique(times, return_inverse=True)
    if distinct[-1] <= 0:
        return np.tile(start, (len(times), 1))
    solved = solve_ivp(
        velocity, (0, distinct[-1]), start, "LSODA", distinct, events=overflows, rtol=tolerance, atol=tolerance / 100
    )
    if solved.status < 0:
        raise NotCovered(f"the mean ODE could not be integrated ({solved.message}); try kind='discrete'")
    path = np.full((len(distinct), len(start)), np.inf)
    path[: len(solved.t)] = np.transpose(solved.y).reshape(-1, len(start))
    return path[positions]

"""What the theory tells a limit study: how long runs take to mix, and which of their moments are finite."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
import xarray as xr

from gtdjax.core.sweeps import select
from gtdjax.theory import progress, tails
from gtdjax.theory.edge_traces import simplified
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.linear_settings import linear_settings
from gtdjax.theory.linearisation import linearise
from gtdjax.theory.solution import Solution
from gtdjax.theory.subject import Subject, first_values

MIXING_TIMES = 5
"""The burn-in must last this many times the slowest mode's time constant."""

HORIZON_TIMES = 20
LEFT_OF_TRANSIENT = 1e-7
MOST_SECOND_MOMENTS = 300_000

FOURTH_MOMENT_MARGIN = 3
"""Where noise sets the limit, E(1 − αX)⁴ passes 1 at a third of the α at which E(1 − αX)² does."""


class Transient(NamedTuple):
    """The mean ODE of one setting near its limit, z′ = generator·z, from ``gap``. ``size`` is that of the limit."""

    rate: float
    generator: np.ndarray
    gap: np.ndarray
    is_theta: np.ndarray
    size: float

    @property
    def decays(self) -> bool:
        return 0 < self.rate < np.inf

    def left(self, burn_in: float, horizon: float) -> float:
        """What remains of it in the mean of θ over the horizon."""
        if not self.decays:
            return np.inf if self.rate <= 0 else 0.0
        early, late = (scipy.linalg.expm(self.generator * time) @ self.gap for time in (burn_in, burn_in + horizon))
        return float(np.linalg.norm(np.linalg.solve(self.generator * horizon, late - early)[self.is_theta]))

    def burn_in(self, horizon: float) -> float:
        """After this it is far below any noise."""
        time = 2 * MIXING_TIMES / self.rate
        while self.left(time, horizon) > LEFT_OF_TRANSIENT * (self.size or np.linalg.norm(self.gap)):
            time *= 1.2
        return time


def transients(subject: Subject, solution: Solution) -> list[Transient]:
    """For each cell of the sweep."""
    found = []
    for cell in progress.cells(subject.sweep):
        iterates = select(subject.description.iterates, cell)
        stepsizes = subject.stepsizes_at(cell, "a limit study")
        limit = solution.set_at(cell)
        linear = linearise(iterates, solution.dynamics_at(cell), limit)
        firsts = [first_values(iterate.first, len(limit.theta)) for iterate in (iterates.theta, iterates.x)]
        gap = linear.frame @ (np.concatenate(firsts) - np.concatenate([limit.theta, limit.x]))
        size = float(np.linalg.norm(limit.theta))
        found.append(
            Transient(linear.slowest_rate(*stepsizes), linear.generator(*stepsizes), gap, linear.is_theta, size)
        )
    return found


def ample_horizon(cells: list[Transient]) -> float | None:
    """For every cell that is stable, or None if there is none."""
    rates = [cell.rate for cell in cells if cell.decays]
    return rounded_up(HORIZON_TIMES / min(rates)) if rates else None


def ample_burn_in(cells: list[Transient], horizon: float) -> float | None:
    times = [cell.burn_in(horizon) for cell in cells if cell.decays]
    return rounded_up(max(times)) if times else None


def rounded_up(number: float) -> float:
    """To two digits, so that every machine chooses alike."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1)
    return float(f"{math.ceil(round(number / unit, 6)) * unit:.2g}")


def finite_order(subject: Subject, cells: list[Transient]) -> xr.DataArray:
    """0 where the variance is known to be infinite, 2 where the fourth moment may be, and otherwise 4."""
    orders = np.full(subject.sweep.size, 4)
    problem = subject.instances.first
    indices: dict[tuple[int, ...], float] = {}
    of_traces = subject.sweep_of(subject.description.traces).dims
    for position, cell in enumerate(subject.sweep.cells()):
        theta = select(subject.description.iterates.theta, cell)
        bound = theta.radius if theta.mirror is None else theta.mirror.level
        if bound is not None and bound < np.inf:
            continue
        key = tuple(cell[dim] for dim in of_traces)
        if key not in indices:
            traces = simplified(select(subject.description.traces, cell))
            indices[key] = (None if traces.clip is not None else tails.tail_index(problem, traces)) or np.inf
        orders[position] = 0 if cells[position].rate < 0 or indices[key] <= 2 else 2 if indices[key] <= 4 else 4
    if problem.n_states * (2 * problem.n_features) ** 2 <= MOST_SECOND_MOMENTS:
        orders = np.minimum(orders, [_exact_order(subject.at(cell)) for cell in progress.cells(subject.sweep)])
    return subject.sweep.stack(orders)


def _exact_order(subject: Subject) -> int:
    """Of one setting, by the recursion of its second moments if it has one."""
    with contextlib.suppress(NotCovered):
        Solution(subject).require_one_rest({})
        (setting,) = linear_settings(subject, "a limit study")
        if setting.spectral_radius(FOURTH_MOMENT_MARGIN * setting.stepsizes) >= 1:
            return 2 if setting.spectral_radius(setting.stepsizes) < 1 else 0
    return 4

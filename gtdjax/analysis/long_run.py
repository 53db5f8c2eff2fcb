"""Which moments of the iterates are finite in the long run."""

import contextlib

import numpy as np
import xarray as xr

from gtdjax.analysis.mixing import Transient
from gtdjax.core.sweeps import select
from gtdjax.theory import progress, tails
from gtdjax.theory.edge_traces import simplified
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.linear_settings import linear_settings
from gtdjax.theory.solution import Solution
from gtdjax.theory.subject import Subject

MOST_SECOND_MOMENTS = 300_000
ORDERS = (4, 3, 2)


def finite_order(subject: Subject, cells: list[Transient]) -> xr.DataArray:
    """0 where the variance is known to be infinite, and otherwise the highest of ``ORDERS`` that is safely finite."""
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
        # A run's mean sums very many traces, so a finite variance of theirs serves it as a third moment would.
        orders[position] = 0 if cells[position].rate < 0 or indices[key] <= 2 else 3 if indices[key] <= 4 else 4
    if problem.n_states * (2 * problem.n_features) ** 2 <= MOST_SECOND_MOMENTS:
        orders = np.minimum(orders, [_exact_order(subject.at(cell)) for cell in progress.cells(subject.sweep)])
    return subject.sweep.stack(orders)


def _exact_order(subject: Subject) -> int:
    """Of one setting, by the recursion of its second moments if it has one."""
    with contextlib.suppress(NotCovered):
        Solution(subject).require_one_rest({})
        (setting,) = linear_settings(subject, "a limit study")
        # Where noise sets the limit, E|1 − αX|ᵖ passes 1 at 1/(p − 1) of the α at which E(1 − αX)² does.
        return next((order for order in ORDERS if setting.spectral_radius((order - 1) * setting.stepsizes) < 1), 0)
    return 4

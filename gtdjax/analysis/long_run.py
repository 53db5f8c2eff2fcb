"""Which moments of the iterates are finite in the long run."""

import enum
import functools

import numpy as np
import xarray as xr

from gtdjax.analysis.mixing import Transient
from gtdjax.core.sweeps import select
from gtdjax.rules.iterates import Iterate
from gtdjax.theory import progress, tails
from gtdjax.theory.edge_traces import simplified
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.linear_settings import linear_settings
from gtdjax.theory.solution import Cell, Solution
from gtdjax.theory.subject import Subject

MOST_SECOND_MOMENTS = 300_000


class Support(enum.IntEnum):
    """What the moments of a cell support. Each level includes those below it."""

    NOTHING = 0
    """The variance is infinite."""

    VALUES = 1
    """Estimates, but no interval."""

    MEANS = 2
    """Intervals of means, which need the mean of a few seeds to be nearly Gaussian."""

    SQUARES = 3
    """Intervals of mean squares, which rest on the fourth moment."""


def support(subject: Subject, solution: Solution, transients: list[Transient]) -> xr.DataArray:
    """The ``Support`` of each cell."""
    problem = subject.instances.first
    of_traces = subject.sweep_of(subject.description.traces)
    by_tails = functools.cache(lambda *cell: _by_tails(subject, dict(zip(of_traces.dims, cell, strict=True))))
    levels = []
    for cell, transient in zip(progress.cells(subject.sweep), transients, strict=True):
        if _is_bounded(select(subject.description.iterates.theta, cell)):
            level = Support.SQUARES
        elif transient.rate < 0:
            level = Support.NOTHING
        else:
            level = by_tails(*(cell[dim] for dim in of_traces.dims))
        if problem.n_states * (2 * problem.n_features) ** 2 <= MOST_SECOND_MOMENTS:
            level = min(level, _by_second_moments(subject, solution, cell))
        levels.append(level)
    return subject.sweep.stack(np.array(levels, int))


def _is_bounded(theta: Iterate) -> bool:
    bound = theta.radius if theta.mirror is None else theta.mirror.level
    return bound is not None and bool(bound < np.inf)


def _by_tails(subject: Subject, cell: Cell) -> Support:
    traces = simplified(select(subject.description.traces, cell))
    index = None if traces.clip is not None else tails.tail_index(subject.instances.first, traces)
    if index is None or index > 4:
        return Support.SQUARES
    # A run's mean sums very many traces, so a finite variance of theirs serves it as a third moment would.
    return Support.MEANS if index > 2 else Support.NOTHING


def _by_second_moments(subject: Subject, solution: Solution, cell: Cell) -> Support:
    """By the recursion of the setting's second moments, if it has one."""
    try:
        solution.require_one_rest(cell)
        (setting,) = linear_settings(subject.at(cell), "a limit study")
    except NotCovered:
        return Support.SQUARES
    # Where noise sets the limit, E|1 − αX|ᵖ passes 1 at 1/(p − 1) of the α at which E(1 − αX)² does.
    for level, power in ((Support.SQUARES, 4), (Support.MEANS, 3), (Support.VALUES, 2)):
        if setting.spectral_radius((power - 1) * setting.stepsizes) < 1:
            return level
    return Support.NOTHING

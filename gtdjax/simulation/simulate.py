"""The entry points that run algorithms."""

import math
from typing import Any

import numpy as np
import xarray as xr

from gtdjax.engine import devices, threads
from gtdjax.engine.runner import Runner, Target
from gtdjax.engine.trajectories import given_walk
from gtdjax.problems.problem import Problem
from gtdjax.simulation import results
from gtdjax.simulation.experiment import Experiment, require_result_memory
from gtdjax.simulation.request import DEFAULT_RECORD, DEFAULT_STATISTICS, Request


def simulate(
    problem: Any,
    algorithm: Any,
    *,
    steps: int,
    seeds: Any,
    record: Any = DEFAULT_RECORD,
    at: Any = 100,
    window: tuple[int, int] | None = None,
    statistics: Any = DEFAULT_STATISTICS,
    dtype: Any = "float64",
    progress: bool | None = None,
    epsilon: Any = None,
    segment: int | None = None,
    thresholds: Any = None,
    tile: tuple[int, int] | None = None,
) -> xr.Dataset:
    """Run an algorithm for every seed and every setting of its axes.

    Args:
        problem: a problem, or a function from a seed to one.
        algorithm: an algorithm, or a dict of named ones, which see the same trajectories.
        steps: the number of updates. Step n is the iterate after n of them.
        seeds: a count, or a list of integers.
        record: what to keep at the steps ``at``: names, a user's functions, or a dict of functions by name.
        at: n for step 0 and the ends of n even intervals, or a list of steps.
        window: (start, stop), to take ``statistics`` over every iterate with start ≤ n < stop.
        dtype: ``"float64"`` or ``"float32"``.
        progress: whether to show a progress bar. By default a long run shows one in a terminal or in Jupyter.
        epsilon, segment, thresholds: for the statistics ``time_within``, ``segments_within`` and ``trace_tail``.
        tile: (seeds, settings) that one kernel advances together. It changes only the speed and the rounding.

    Returns:
        A Dataset with the dimensions (``algorithm``, sweep axes, ``seed``, ``step``, ``feature``). A value that
        is not finite is stored as ``inf``, and marks its run as ``diverged``.

    >>> import gtdjax as gj
    >>> algorithm = gj.GTDb(alpha=gj.axis("alpha", [0.001, 0.01]), eta=4, lam=0.5)
    >>> dict(simulate(gj.problems.four_loops(), algorithm, steps=1000, seeds=8).rmspbe.sizes)
    {'alpha': 2, 'seed': 8, 'step': 101}
    """
    request = Request.read(
        steps=steps,
        seeds=seeds,
        record=record,
        at=at,
        window=window,
        statistics=statistics,
        dtype=dtype,
        epsilon=epsilon,
        segment=segment,
        thresholds=thresholds,
        tile=tile,
    )
    experiment = Experiment.plan(problem, algorithm, request)
    with threads.progress_bar(experiment.updates, progress) as bar:
        return run_in_memory(experiment, bar)


def replay(
    problem: Problem,
    algorithm: Any,
    states: Any,
    actions: Any = None,
    rewards: Any = None,
    discounts: Any = None,
    *,
    record: Any = ("theta", "x"),
) -> xr.Dataset:
    """``theta`` and ``x`` at every step of a given trajectory.

    The optional arrays have one entry fewer than ``states``, and are needed only where the states leave the
    transition ambiguous. Without ``rewards``, the problem's mean rewards are used.

    >>> import gtdjax as gj
    >>> replay(gj.problems.two_state(), gj.TD(0.5), states=[0, 0, 1]).theta.shape
    (3, 1)
    """
    if not isinstance(problem, Problem):
        raise ValueError("replay needs one Problem; if you have a function of the seed, call it")
    walk, steps = given_walk(problem, states, actions, rewards, discounts)
    request = Request.read(steps=steps, seeds=1, record=record, at=max(steps, 1))
    experiment = Experiment.plan(problem, algorithm, request, world=walk)
    with threads.progress_bar(experiment.updates, None) as bar:
        return run_in_memory(experiment, bar).isel(seed=0, drop=True)


def runners_for(experiment: Experiment, workers: list[Any]) -> dict[Any, Runner]:
    tile = experiment.request.tile
    return {name: Runner(job, devices.plan(job, workers, tile)) for name, job in experiment.jobs.items()}


def run_in_memory(experiment: Experiment, bar: Any) -> xr.Dataset:
    workers = devices.workers()
    runners = runners_for(experiment, workers)
    sizes, runs, first = results.variables(runners), results.run_sizes(experiment), next(iter(runners.values()))
    frame = results.frame(experiment, sizes, workers[0])
    bytes_per_run = sum(math.prod(shape) * first.dtype(name).itemsize for name, shape in first.shapes().items())
    require_result_memory(len(runners) * experiment.sweep.size, experiment.request, bytes_per_run)

    sweep, seeds = experiment.sweep, len(experiment.request.seeds)
    arrays = first.allocate(len(runners), sweep.size, seeds)
    for index, runner in enumerate(runners.values()):
        own = {name: array[index] for name, array in arrays.items()}
        # An algorithm that lacks some axes runs once, at their first values, and is copied along them.
        cells = sweep.cells_of(runner.job.sweep)
        rows = np.unique(cells, return_index=True)[1]
        threads.fill(runner, Target(own, rows), workers, bar)
        for row in np.setdiff1d(np.arange(sweep.size), rows):
            for array in own.values():
                array[row] = array[rows[cells[row]]]
    shaped = {name: array.reshape(*runs.values(), *array.shape[3:]) for name, array in arrays.items()}
    return results.filled(frame, runs, sizes, shaped)

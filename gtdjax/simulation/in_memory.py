"""Running an experiment into arrays in memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from gtdjax.core import datasets
from gtdjax.engine import devices, threads
from gtdjax.engine.runner import Piece, Runner, Target
from gtdjax.simulation import cluster, results, tasks
from gtdjax.simulation.experiment import Experiment, require_result_memory


def hardware_of(client: cluster.Client | None) -> devices.Hardware:
    return devices.hardware() if client is None else cluster.hardware(client)


def runners_for(experiment: Experiment, hardware: devices.Hardware) -> dict[str | None, Runner]:
    tile = experiment.request.tile
    return {name: Runner(job, devices.plan(job, hardware, tile)) for name, job in experiment.jobs.items()}


def device_name(runners: Iterable[Runner], client: cluster.Client | None) -> str:
    return "cluster" if client is not None else ", ".join(sorted({each.workers()[0].device_kind for each in runners}))


class _Into(NamedTuple):
    target: Target
    piece: Piece

    def checkpoints(self) -> Iterator[bytes]:
        return iter(())

    def keep(self, checkpoint: bytes) -> None:
        return None

    def finish(self, arrays: dict[str, np.ndarray]) -> None:
        settings, seeds = self.piece
        for name, values in arrays.items():
            self.target.arrays[name][settings, seeds.start : seeds.stop] = values


def run(experiments: Sequence[Experiment], bar: threads.Bar, client: cluster.Client | None = None) -> list[xr.Dataset]:
    """All of them are checked before any is run."""
    hardware = hardware_of(client)
    runners = [runners_for(experiment, hardware) for experiment in experiments]
    sizes = [results.variables(own, each.request) for own, each in zip(runners, experiments, strict=True)]
    names = [device_name(own.values(), client) for own in runners]
    frames = [results.frame(*each) for each in zip(experiments, sizes, names, strict=True)]
    every = [runner for own in runners for runner in own.values()]
    settings = sum(runner.job.sweep.size for runner in every)
    bytes_per_run = sum(runner.job.sweep.size * runner.bytes_per_run for runner in every) // settings
    require_result_memory(settings, experiments[0].request, bytes_per_run)
    bar.expect(sum(experiment.updates for experiment in experiments))
    arrays = dict(zip(every, _filled(every, bar, client), strict=True))
    return [
        datasets.filled(
            frame,
            {name: runner.job.sweep.dims for name, runner in own.items()},
            own_sizes,
            {name: arrays[runner] for name, runner in own.items()},
        )
        for frame, own, own_sizes in zip(frames, runners, sizes, strict=True)
    ]


def _filled(runners: list[Runner], bar: threads.Bar, client: cluster.Client | None) -> Iterator[dict[str, np.ndarray]]:
    """The arrays of each, with the axes (its sweep's, seed, …)."""
    grids = [runner.job.sweep for runner in runners]
    targets = [
        Target(runner.allocate(grid.size, len(runner.job.seeds)), np.arange(grid.size))
        for runner, grid in zip(runners, grids, strict=True)
    ]
    pairs = list(zip(runners, targets, strict=True))
    if client is None:
        for runner, target in pairs:
            threads.fill(runner, target, runner.workers(), bar)
    else:
        todo = [tasks.Task(runner, piece, _Into(into, piece)) for runner, into in pairs for piece in tasks.cut(runner)]
        cluster.run(client, todo, bar)
    for grid, target in zip(grids, targets, strict=True):
        yield {name: array.reshape(*grid.shape, *array.shape[1:]) for name, array in target.arrays.items()}

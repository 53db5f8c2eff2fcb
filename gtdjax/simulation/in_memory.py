"""Running an experiment into arrays in memory."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from gtdjax.core import datasets
from gtdjax.engine import devices, threads
from gtdjax.engine.runner import Piece, Runner, Target
from gtdjax.simulation import cluster, results, tasks
from gtdjax.simulation.experiment import Experiment, require_result_memory


def runners_for(experiment: Experiment, client: cluster.Client | None = None) -> dict[str | None, Runner]:
    runners = {}
    workers = devices.workers()
    for name, job in experiment.jobs.items():
        tiling = experiment.request.tile or (None if client is None else cluster.worker_tiling(client, job))
        runners[name] = Runner(job, devices.plan(job, workers, tiling))
    return runners


class _Into(NamedTuple):
    target: Target
    settings: np.ndarray
    piece: Piece

    def checkpoint(self) -> None:
        return None

    def keep(self, checkpoint: bytes) -> None:
        return None

    def finish(self, arrays: dict[str, np.ndarray]) -> None:
        for name, values in arrays.items():
            self.target.arrays[name][
                self.target.rows[self.settings], self.piece.seeds.start : self.piece.seeds.stop
            ] = values


def run(experiment: Experiment, bar: threads.Bar, client: cluster.Client | None = None) -> xr.Dataset:
    runners = runners_for(experiment, client)
    sweep = experiment.sweep
    workers = devices.workers()
    sizes = results.variables(runners)
    runs = results.run_sizes(experiment)
    first = next(iter(runners.values()))
    frame = results.frame(experiment, sizes, workers[0].device_kind if client is None else "cluster")
    require_result_memory(len(runners) * sweep.size, experiment.request, first.bytes_per_run)
    arrays = first.allocate(len(runners), sweep.size, len(experiment.request.seeds))
    bar.expect(experiment.updates)
    for index, runner in enumerate(runners.values()):
        # An algorithm that lacks some axes runs once, at their first values, and is copied along them.
        cells = sweep.cells_of(runner.job.sweep)
        target = Target({name: array[index] for name, array in arrays.items()}, np.unique(cells, return_index=True)[1])
        if client is None:
            threads.fill(runner, target, workers, bar)
        else:
            todo = [
                tasks.Task(runner, piece, _Into(target, runner.settings(piece), piece)) for piece in tasks.cut(runner)
            ]
            cluster.run(client, todo, bar)
        for row in np.setdiff1d(np.arange(sweep.size), target.rows):
            for array in target.arrays.values():
                array[row] = array[target.rows[cells[row]]]
    shaped = {name: array.reshape(*runs.values(), *array.shape[3:]) for name, array in arrays.items()}
    return datasets.filled(frame, runs, sizes, shaped)

"""Running simulations into folders, doing only what the folders lack."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from gtdjax.core import views
from gtdjax.engine import devices, threads
from gtdjax.engine.runner import HEALTH, Piece, Runner
from gtdjax.engine.tiling import Tiling
from gtdjax.simulation import cluster, continuation, results, tasks
from gtdjax.simulation.experiment import Experiment
from gtdjax.simulation.growth import Growth
from gtdjax.simulation.placement import Placement, Simulation
from gtdjax.storage import pieces
from gtdjax.storage.assembly import assemble
from gtdjax.storage.folder import Folder
from gtdjax.storage.plans import Holding, StoredPlan
from gtdjax.storage.seals import Unsound


def run(
    simulations: Sequence[Simulation],
    folders: Sequence[Folder],
    placement: Placement,
    bar: threads.Bar,
    begin: Callable[[], None] = lambda: None,
) -> list[xr.Dataset] | None:
    """The results, or None if other shards have yet to finish.

    Nothing is written until every folder has accepted its simulation. Then ``begin`` is called first.
    """
    growths = [Growth.of(folder, each, placement.client) for folder, each in zip(folders, simulations, strict=True)]
    Growth.require_room(growths)
    begin()
    growths = [growth.written() for growth in growths]
    placement.accepted()
    turns = itertools.count()
    is_own = (turn % placement.shards == placement.shard for turn in turns)
    todo = [task for growth in growths for task in _tasks(growth, is_own)]
    bar.expect(sum(task.updates for task in todo))
    if placement.client is None:
        threads.share(tasks.run_here, todo, devices.workers(), bar)
    elif todo:
        cluster.run(placement.client, todo, bar)
    if placement.shards > 1 and not all(map(_has_every_file, growths)):
        return None
    return [assemble(each.folder, list(each.plans), each.seeds, lazy=placement.lazy) for each in growths]


def _needed(plan: StoredPlan, seeds: np.ndarray) -> list[Holding]:
    is_wanted = np.isin(plan.seeds, seeds)
    return [piece for piece in plan.holdings if is_wanted[piece.seeds.start : piece.seeds.stop].any()]


def _has_every_file(growth: Growth) -> bool:
    present = {f"pieces/{name}" for name in growth.folder.names_in("pieces")}
    return all(pieces.file_name(piece) in present for plan in growth.plans for piece in _needed(plan, growth.seeds))


def _tasks(growth: Growth, is_own: Iterator[bool]) -> Iterator[tasks.Task]:
    folder = growth.folder
    for plan, experiment in growth.plans.items():
        runner_of = functools.cache(functools.partial(_runner, experiment))
        own = [holding for holding in _needed(plan, growth.seeds) if next(is_own)]
        for holding, fault in zip(own, pieces.for_each(functools.partial(pieces.fault_of, folder), own), strict=True):
            if fault is not None:
                folder.begin("simulation", {})
                runner = runner_of(holding.algorithm, holding.batch.tiling)
                piece = Piece(np.sort(holding.settings), holding.seeds)
                yield tasks.Task(runner, piece, _Into(folder, plan, holding, runner), keeps_states=True)


def _runner(experiment: Experiment, algorithm: int, tiling: Tiling) -> Runner:
    job = list(experiment.jobs.values())[algorithm]
    return Runner(job, devices.plan(job, devices.workers(), tiling))


class _Into(NamedTuple):
    """The file of a piece that ``plan`` holds. The runner's rows are in the order of that plan's settings."""

    folder: Folder
    plan: StoredPlan
    holding: Holding
    runner: Runner

    @property
    def _role(self) -> str:
        return f"checkpoint {self.holding.name} for {self.plan.mark}"

    def checkpoints(self) -> Iterator[bytes]:
        try:
            kept = self.folder.read(pieces.checkpoint_name(self.holding), self._role)
        except Unsound:
            kept = None
        if kept is not None:
            yield kept
        if self.holding.batch.goes_on and (begun := continuation.progress(self.folder, self.holding, self.runner)):
            yield begun.to_bytes(self.runner)

    def keep(self, checkpoint: bytes) -> None:
        self.folder.write(pieces.checkpoint_name(self.holding), self._role, checkpoint)

    def finish(self, arrays: dict[str, np.ndarray]) -> None:
        rows = views.sliced(np.argsort(np.argsort(self.holding.settings)))
        arrays = {name: values[rows] for name, values in arrays.items()}
        arrays[HEALTH] = np.packbits(arrays[HEALTH], -1)
        pieces.write(self.folder, self.holding, pieces.Contents(arrays, self.runner.packing.layout), results.versions())

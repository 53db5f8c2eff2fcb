"""Running simulations into folders, doing only what the folders lack."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from gtdjax.core import views
from gtdjax.engine import devices, threads
from gtdjax.engine.job import Job
from gtdjax.engine.runner import HEALTH, Piece, Runner
from gtdjax.engine.tiling import Tiling
from gtdjax.simulation import bundles, cluster, continuation, results, tasks
from gtdjax.simulation.bundles import Bundle
from gtdjax.simulation.growth import Growth
from gtdjax.simulation.placement import Placement, Simulation
from gtdjax.storage import pieces, seals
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
        for on_cpu in (False, True):
            own = [task for task in todo if task.runner.on_cpu == on_cpu]
            threads.share(tasks.run_here, own, devices.workers(on_cpu=on_cpu), bar)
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
        own = [holding for holding in _needed(plan, growth.seeds) if next(is_own)]
        missing = collections.defaultdict(list)
        for holding, fault in zip(own, pieces.for_each(functools.partial(pieces.fault_of, folder), own), strict=True):
            if fault is not None:
                missing[holding.algorithm, holding.plan, holding.batch].append(holding)
        for (algorithm, *_), holdings in missing.items():
            folder.begin("simulation", {})
            job = list(experiment.jobs.values())[algorithm]
            yield from _tasks_of_batch(growth, plan, job, holdings)


def _tasks_of_batch(growth: Growth, plan: StoredPlan, job: Job, holdings: list[Holding]) -> Iterator[tasks.Task]:
    """A task for each piece on a CPU, and for each bundle of them on a GPU."""
    hardware = growth.hardware
    on_a_core = Runner(job, devices.plan(job, hardware.cpu, holdings[0].batch.tiling))
    tile = growth.simulation.request.tile
    together = None if hardware.platform == "cpu" else devices.plan(Bundle(tuple(holdings)).job(job), hardware, tile)
    if together is None or together.backend.on_cpu:
        for holding in holdings:
            piece = Piece(np.sort(holding.settings), holding.seeds)
            yield tasks.Task(on_a_core, piece, _Into(growth.folder, plan, holding, on_a_core), keeps_states=True)
        return
    most_runs = max(1, min(together.tiling.runs, bundles.MOST_BYTES // on_a_core.stored_bytes))
    one_device = hardware._replace(count=1, is_chosen=True)
    tilings: dict[int, Tiling] = {}
    for bundle in bundles.bundled(holdings, most_runs, hardware.count):
        own = bundle.job(job)
        # Bundles of one width share a tiling, and so a kernel.
        planned = devices.plan(own, one_device, tilings.get(len(bundle.settings), tile))
        tilings[len(bundle.settings)] = planned.tiling
        runner = Runner(own, planned)
        sinks = [_Into(growth.folder, plan, holding, on_a_core) for holding in bundle.holdings]
        yield tasks.Task(runner, bundle.piece, _IntoMany(bundle, sinks, runner), keeps_states=True)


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
        yield from self.kept(self._role)
        if (begun := self.begun()) is not None:
            yield begun.to_bytes(self.runner)

    def kept(self, role: str) -> list[bytes]:
        """The piece's checkpoint, if it is sound and has this role."""
        try:
            kept = self.folder.read(pieces.checkpoint_name(self.holding), role)
        except Unsound:
            return []
        return [] if kept is None else [kept]

    def begun(self) -> tasks.Progress | None:
        """As far as the study had taken its runs before it grew."""
        return continuation.progress(self.folder, self.holding, self.runner) if self.holding.batch.goes_on else None

    def keep(self, checkpoint: bytes) -> None:
        self.folder.write(pieces.checkpoint_name(self.holding), self._role, checkpoint)

    def finish(self, arrays: dict[str, np.ndarray]) -> None:
        rows = views.sliced(np.argsort(np.argsort(self.holding.settings)))
        arrays = {name: values[rows] for name, values in arrays.items()}
        arrays[HEALTH] = np.packbits(arrays[HEALTH], -1)
        pieces.write(self.folder, self.holding, pieces.Contents(arrays, self.runner.packing.layout), results.versions())


class _IntoMany(NamedTuple):
    """The files of a bundle's pieces. Its checkpoint takes the place of its first piece's."""

    bundle: Bundle
    sinks: list[_Into]
    runner: Runner

    @property
    def _role(self) -> str:
        names = " ".join(sink.holding.name for sink in self.sinks)
        return f"checkpoint of bundle {seals.checksum(names.encode())} for {self.sinks[0].plan.mark}"

    def checkpoints(self) -> Iterator[bytes]:
        yield from self.sinks[0].kept(self._role)
        whole = tasks.Progress.fresh(self.runner, self.bundle.piece, keeps_states=True)
        for sink in self.sinks:
            if (begun := sink.begun()) is None:
                return
            for name, values in begun.arrays.items():
                whole.arrays[name][self.bundle.place(sink.holding)] = values
            whole.cursor = begun.cursor
            whole.updates += begun.updates
        yield whole.to_bytes(self.runner)

    def keep(self, checkpoint: bytes) -> None:
        first = self.sinks[0]
        first.folder.write(pieces.checkpoint_name(first.holding), self._role, checkpoint)

    def finish(self, arrays: dict[str, np.ndarray]) -> None:
        for sink in self.sinks[::-1]:
            place = self.bundle.place(sink.holding)
            sink.finish({name: values[place] for name, values in arrays.items()})

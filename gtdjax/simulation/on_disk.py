"""Running an experiment into a folder, doing only what the folder lacks."""

import dataclasses
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xarray as xr

from gtdjax.core.checks import whole
from gtdjax.core.memory import format_bytes, require_memory
from gtdjax.engine import devices, threads
from gtdjax.engine.runner import Runner
from gtdjax.engine.tiling import Tiling
from gtdjax.simulation import cluster, in_memory, recognition, results, spot_checks, tasks
from gtdjax.simulation.experiment import Algorithms, AnyProblem, Experiment
from gtdjax.simulation.request import Request
from gtdjax.storage import files, loading
from gtdjax.storage.folder import Folder, PieceEntry, StoredPlan


def read_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if np.shape(shard) != (2,):
        raise ValueError(f"shard must be (i, n), for part i of n; got {shard!r}")
    count = whole("the number of shards", shard[1], 1)
    # Job arrays count from 0 or from 1, and either covers every part.
    return whole("the shard's number", shard[0], 0, count) % count, count


def run(
    problem: AnyProblem,
    algorithm: Algorithms,
    request: Request,
    out: str | os.PathLike,
    client: cluster.Client | None,
    shard: tuple[int, int] | None,
    bar: threads.Bar,
    lazy: bool | None = None,
) -> xr.Dataset | None:
    """The result, or None if other shards have yet to finish."""
    folder, (part, parts) = Folder(out), read_shard(shard)
    planned = _plans(folder, problem, algorithm, request, client)
    todo = []
    for plan, experiment in planned:
        own = {piece.name for index, piece in enumerate(plan.pieces) if index % parts == part}
        missing = [piece for piece in folder.missing(plan, request.seeds) if piece.name in own]
        todo += _tasks(folder, plan, experiment, missing)
    bar.expect(sum(task.updates for task in todo))
    if client is None:
        threads.share(tasks.run_here, todo, devices.workers(), bar)
    elif todo:
        cluster.run(client, todo, bar)
    plans = [plan for plan, _ in planned]
    if parts > 1 and any(any(folder.missing(plan, request.seeds)) for plan in plans):
        return None
    return loading.assemble(folder, plans, request.seeds, lazy=lazy)


def _plans(
    folder: Folder, problem: AnyProblem, algorithm: Algorithms, request: Request, client: cluster.Client | None
) -> list[tuple[StoredPlan, Experiment]]:
    """The folder's plans, each checked against this study, and a new one if the request has other seeds."""
    if (manifest := folder.manifest()) and manifest["kind"] != "simulation":
        raise folder.refuse("it is a limit study")
    if earlier := folder.plans():
        # All the runs in a folder are judged by one bound. Release 0.1 had none.
        request = dataclasses.replace(request, blow_up=earlier[0].details.get("blow_up") or np.inf)
    experiments: dict[bytes, Experiment] = {}

    def experiment_for(seeds: np.ndarray) -> Experiment:
        if seeds.tobytes() not in experiments:
            experiments[seeds.tobytes()] = Experiment.plan(
                problem, algorithm, dataclasses.replace(request, seeds=seeds), False
            )
        return experiments[seeds.tobytes()]

    while True:
        plans = folder.plans()
        for plan in plans:
            if changed := _differences(folder, plan, experiment_for):
                raise folder.refuse(f"it differs in {' and '.join(changed)}")
        seeds = request.seeds[
            ~np.isin(request.seeds, np.concatenate([request.seeds[:0], *(plan.seeds for plan in plans)]))
        ]
        if not seeds.size:
            break
        folder.add_plan(_new_plan(folder, len(plans), experiment_for(seeds), client))
    folder.add_manifest("simulation", {key: value for key, value in plans[0].frame.attrs.items() if key != "seeds"})
    return [(plan, experiment_for(plan.seeds)) for plan in plans]


def _differences(folder: Folder, plan: StoredPlan, experiment_for: Callable[[np.ndarray], Experiment]) -> list[str]:
    """The parts of the study in which the plan differs."""
    experiment = experiment_for(plan.seeds)
    settings = recognition.settings(experiment)
    changed = [name for name, value in plan.details["identity"].items() if settings.get(name) != value]
    if not changed and _has_another_estimate(plan, experiment):
        return ["the estimate of the optimum from which its errors are measured, which this release makes otherwise"]
    if "code" in plan.details:
        return changed or recognition.changed_code(plan.details["code"], experiment)
    # In a plan without that key, the fingerprint of a part with users' code cannot be worked out again.
    with_code = recognition.code_keys(experiment)
    if certain := [name for name in changed if name not in with_code]:
        return certain
    return [] if not changed or spot_checks.reproduces(folder, plan, experiment_for) else changed


def _has_another_estimate(plan: StoredPlan, experiment: Experiment) -> bool:
    if "theta_opt" not in plan.frame:
        return False
    found = results.reference_values(experiment).get("theta_opt")
    return found is None or not np.allclose(plan.frame.theta_opt, found, rtol=1e-6, atol=1e-9, equal_nan=True)


def _new_plan(folder: Folder, number: int, experiment: Experiment, client: cluster.Client | None) -> StoredPlan:
    runners = in_memory.runners_for(experiment, client)
    sizes, first = results.variables(runners), next(iter(runners.values()))
    frame = results.frame(experiment, sizes, devices.workers()[0].device_kind if client is None else "cluster")
    _check_room(folder, list(runners.values()))
    algorithms, blocks = [], []
    for name, runner in runners.items():
        pieces = tasks.cut(runner)
        columns = [piece for piece in pieces if piece.seeds.start == 0]
        blocks.append(np.zeros(runner.job.sweep.size, np.int32))
        for block, piece in enumerate(columns):
            blocks[-1][runner.settings(piece)] = block
        layout = {"seeds_per_piece": len(pieces[0].seeds), "tiling": dataclasses.asdict(runner.tiling)}
        algorithms.append({"name": name, "axes": runner.job.sweep.dims, **layout})
    details: dict[str, object] = {
        "identity": recognition.settings(experiment),
        "run_dims": list(results.run_sizes(experiment)),
        "variables": sizes,
        "dtypes": {name: first.dtype(name).name for name in sizes},
        "algorithms": algorithms,
        "blow_up": experiment.request.blow_up if experiment.request.blow_up < np.inf else None,
    }
    if (code := recognition.code_of(experiment)) is not None:
        details["code"] = code
    return StoredPlan(number, frame, details, blocks)


def _check_room(folder: Folder, runners: list[Runner]) -> None:
    tile_bytes = max(runner.bytes_per_run * runner.tiling.runs for runner in runners)
    require_memory(
        3 * len(devices.workers()) * tile_bytes, "the record of one tile of runs", "lower at, or record less"
    )
    needed = sum(runner.bytes_per_run * runner.job.sweep.size * len(runner.job.seeds) for runner in runners)
    nearest = next(path for path in (folder.path.absolute(), *folder.path.absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(nearest).free):
        raise ValueError(
            f"the result needs {format_bytes(needed)} of disk, but {nearest} has {format_bytes(free)} free; "
            "lower at or seeds, or record less"
        )


def _tasks(folder: Folder, plan: StoredPlan, experiment: Experiment, missing: list[PieceEntry]) -> list[tasks.Task]:
    todo = []
    for index, (job, own) in enumerate(zip(experiment.jobs.values(), plan.details["algorithms"], strict=True)):
        if entries := [entry for entry in missing if entry.algorithm == index]:
            runner = Runner(job, devices.plan(job, devices.workers(), Tiling(**own["tiling"])))
            todo += [
                tasks.Task(runner, runner.piece_of(entry.settings, entry.seeds), _Into(folder, plan, entry))
                for entry in entries
            ]
    return todo


class _Into(NamedTuple):
    folder: Folder
    plan: StoredPlan
    entry: PieceEntry

    def checkpoint(self) -> bytes | None:
        try:
            return self.folder.checkpoint_path(self.entry).read_bytes()
        except FileNotFoundError:
            return None

    def keep(self, checkpoint: bytes) -> None:
        files.write(self.folder.checkpoint_path(self.entry), checkpoint)

    def finish(self, arrays: dict[str, np.ndarray]) -> None:
        plan, entry, frame = self.plan, self.entry, self.plan.frame
        own, sizes = plan.details["algorithms"][entry.algorithm], plan.details["variables"]
        cells = np.unravel_index(entry.settings, [frame.sizes[dim] for dim in own["axes"]] or [1])
        coords = {dim: ("setting", frame[dim].values[cell]) for dim, cell in zip(own["axes"], cells, strict=False)}
        coords |= {"seed": plan.seeds_of(entry)}  # type: ignore[dict-item]
        coords |= {dim: frame[dim].values for dims in sizes.values() for dim in dims if dim in frame.coords}
        data = {name: (("setting", "seed", *sizes[name]), values) for name, values in arrays.items()}
        attributes = {"algorithm": own["name"] or frame.attrs["algorithm"], **results.versions()}
        files.write_dataset(self.folder.piece_path(entry), xr.Dataset(data, coords, attributes))
        self.folder.checkpoint_path(entry).unlink(missing_ok=True)

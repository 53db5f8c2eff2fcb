"""Taking stored runs on for more steps."""

from collections.abc import Iterator

import numpy as np

from gtdjax.engine.job import Job
from gtdjax.engine.runner import HEALTH, STATE, Cursor, Piece, Runner, unhealthy_since
from gtdjax.simulation.experiment import Experiment
from gtdjax.simulation.tasks import Progress
from gtdjax.storage import pieces
from gtdjax.storage.folder import Folder
from gtdjax.storage.plans import Holding, StoredPlan
from gtdjax.storage.seals import Unsound


def obstacles(plan: StoredPlan, experiment: Experiment) -> Iterator[tuple[str, str]]:
    """Why the plan's runs cannot serve the experiment as they are or by going on, and what would let them."""
    job = next(iter(experiment.jobs.values()))
    unit = experiment.request.clock
    if job.steps < plan.steps:
        yield f"it has run for {plan.steps:,} {unit}s, and its runs cannot go back", f"ask for {plan.steps:,} or more"
    elif job.steps == plan.steps:
        if not np.array_equal(job.at, plan.at):
            yield f"it was recorded at other {unit}s", "keep at as it was"
        if job.window != plan.window:
            yield f"its window is {plan.window}", "keep the window as it was"
    else:
        if (lacking := np.setdiff1d(job.at[job.at < plan.steps], plan.at)).size:
            yield f"it was not recorded at {unit} {lacking[0]:,}", _how_to_record(plan.at, job.steps, unit)
        if job.compensated and not job.until(plan.steps).compensated:
            yield "float32 runs of this length are rounded in another way from the start", "ask for fewer steps"
        if of_window := _window_obstacle(plan, job):
            yield of_window


def _how_to_record(at: np.ndarray, steps: int, unit: str) -> str:
    gaps = np.unique(np.diff(at))
    if len(gaps) == 1 and at[0] == 0 and steps % gaps[0] == 0:
        return f"keep its recorded {unit}s, with at={steps // gaps[0]}"
    return f"list in at only {unit}s that it recorded, and later ones"


def _passed(window: tuple[int, int], steps: int) -> range:
    """The iterates of a window that a run has folded into its totals when it stops at ``steps``."""
    return range(window[0], min(window[1], steps))


def _window_obstacle(plan: StoredPlan, job: Job) -> tuple[str, str] | None:
    probes = job.operands.records | job.operands.finals
    start, stop = plan.window
    averages = [name for name, probe in probes.items() if probe.span == "onward"]
    if averages and job.window[0] != start and min(job.window[0], start) < plan.steps:
        return f"{averages[0]} is taken from {start:,} on", f"begin the window at {start:,}"
    passed = _passed(job.window, plan.steps)
    if not passed or job.window == plan.window:
        return None
    later = f"begin it at {plan.steps:,} or later"
    if whole := [name for name, probe in probes.items() if probe.needs_length]:
        return f"{whole[0]} depends on the length of its window {plan.window}", f"keep the window, or {later}"
    if passed != _passed(plan.window, plan.steps):
        longer = f", or lengthen it, as in {start, job.steps}" if start < plan.steps <= stop else ""
        return f"its statistics cover the window {plan.window}", f"keep the window{longer}, or {later}"
    return None


def progress(folder: Folder, holding: Holding, runner: Runner) -> Progress | None:
    """A piece as far as the earlier pieces take it, or None if they are not all there to be used."""
    earlier = holding.plan.extends
    assert earlier is not None
    job = runner.job
    own = holding.in_own_plan
    begun = Progress.fresh(runner, Piece(own.settings, own.seeds), keeps_states=True)
    rows_of_own = np.argsort(np.argsort(holding.settings))
    kept = job.at[job.at < earlier.steps]
    taken = np.searchsorted(earlier.at, kept)
    for piece in holding.plan.earlier:
        seeds = range(max(piece.seeds.start, own.seeds.start), min(piece.seeds.stop, own.seeds.stop))
        if not seeds or piece.algorithm != own.algorithm:
            continue
        _, here, there = np.intersect1d(own.settings, piece.settings, return_indices=True)
        if not here.size:
            continue
        if (arrays := _usable(folder, piece, runner)) is None:
            return None
        source = np.ix_(there, np.array(seeds) - piece.seeds.start)
        target = np.ix_(rows_of_own[here], np.array(seeds) - own.seeds.start)
        begun.arrays[STATE][target] = arrays.pop(STATE)[source]
        arrays[HEALTH] = np.unpackbits(arrays[HEALTH], -1)
        for name, values in arrays.items():
            begun.arrays[name][target[0], target[1], : len(kept)] = values[source][:, :, taken]
    begun.arrays["diverged_at"][...] = -1
    if kept.size:
        healthy = begun.arrays[HEALTH][..., : len(kept)]
        begun.arrays["diverged_at"] = unhealthy_since(begun.arrays["diverged_at"], healthy, kept)
    if not _passed(job.window, earlier.steps):
        in_window = [name for name, probe in job.operands.finals.items() if probe.span == "window"]
        runner.packing.clear_totals(begun.arrays[STATE], in_window)
    return Progress(begun.arrays, Cursor(origin=earlier.steps), own.runs * earlier.steps)


def _usable(folder: Folder, piece: Holding, runner: Runner) -> dict[str, np.ndarray] | None:
    try:
        contents = pieces.read(folder, piece, [*runner.job.operands.records, STATE, HEALTH])
    except Unsound:
        return None
    return contents.arrays if contents is not None and contents.layout == runner.packing.layout else None

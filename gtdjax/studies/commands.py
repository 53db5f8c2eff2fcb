"""What the commands of the command line do."""

import contextlib
import dataclasses
import datetime
import json
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import gtdjax as gj
from gtdjax.analysis import compare, limit_plans, limits
from gtdjax.core import datasets
from gtdjax.core.memory import format_bytes
from gtdjax.core.sweeps import Sweep, select
from gtdjax.engine import devices, threads
from gtdjax.engine.runner import Runner
from gtdjax.problems.instances import read_seeds
from gtdjax.rules.learner import Learner
from gtdjax.simulation import in_memory, on_disk, results, tasks
from gtdjax.simulation.experiment import Experiment
from gtdjax.simulation.explanation import Explanation
from gtdjax.simulation.request import Request
from gtdjax.storage import files, loading
from gtdjax.storage.folder import Folder
from gtdjax.studies import reports, study_file
from gtdjax.studies.study_file import Study
from gtdjax.theory.gaps import NotCovered
from gtdjax.theory.subject import Subject

TRIAL_SECONDS = 0.3


def run(
    path: Path, out: Path, overrides: dict[str, int], scheduler: str | None, shard: Any, progress: bool | None
) -> str:
    study = study_file.read(path, overrides)
    with study_file.located(path):
        _experiments(study, first_seeds=3)
    with _client(scheduler) as client:
        if study.is_limit_study:
            with warnings.catch_warnings():
                # The report says it too.
                warnings.filterwarnings("ignore", "no setting of")
                places = {"out": out, "client": client, "shard": shard, "progress": progress}
                result = limits.study(study.problem, study.algorithm, **study.options | places)
        else:
            with threads.progress_bar(progress) as bar:
                result = on_disk.run(
                    study.problem, study.algorithm, Request.read(**study.options), out, client, shard, bar, lazy=True
                )
    if result is None:
        return f"Shard {shard[0]}/{shard[1]} is finished. {status(out)}"
    name = {} if len(study.algorithms) > 1 else {"name": next(iter(study.algorithms))}
    files.write(
        out / "report.json", json.dumps({"title": study.title, **name, **dataclasses.asdict(study.report)}).encode()
    )
    # A copy of the study, unless that is where it is kept.
    if not (out / "study.toml").exists():
        files.write(out / "study.toml", path.read_bytes())
    if (state := loading.progress(Folder(out))) != loading.COMPLETE:
        return f"The seeds asked for are finished, but there is no report, since an earlier request is not: {state}"
    for stale in out.glob("theory-*.nc"):
        stale.unlink(missing_ok=True)
    for label, prediction in _theory(study, out):
        files.write_dataset(out / f"theory-{label}.nc", prediction)
    return reports.write(out)


def _experiments(study: Study, first_seeds: int | None = None) -> list[Experiment]:
    """Planning a study finds the mistakes that reading its file cannot."""
    options = study.options.copy()
    options["seeds"] = read_seeds(options["seeds"])[:first_seeds]
    if not study.is_limit_study:
        return [Experiment.plan(study.problem, study.algorithm, Request.read(**options), False)]
    options.pop("confidence", None)
    plan = limit_plans.Plan.of(study.problem, study.algorithm, **options)
    return [Experiment.plan(plan.problem, each, request, False) for each, request in plan.all_simulations]


@contextlib.contextmanager
def _client(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise ValueError('--scheduler needs Dask: install gtdjax with the extra "cluster"') from None
    with Client(scheduler) as client:
        yield client


def _theory(study: Study, out: Path) -> Iterator[tuple[str, xr.Dataset]]:
    """What the figures draw beside the simulation, where the theory has it."""
    if study.is_limit_study:
        predictions = {name: _moments(study.problem, each) for name, each in study.algorithms.items()}
        known = {name: each for name, each in predictions.items() if each is not None}
        if len(predictions) > 1 and known:
            yield "moments", datasets.joined(known, {})
        elif len(predictions) == 1:
            yield from (("moments", each) for each in known.values())
            with contextlib.suppress(NotCovered):
                yield from _stability(study.problem, study.algorithm)
    elif study.report.mean_path and not callable(study.problem):
        stored = compare.by_algorithm(loading.load(out, lazy=True))
        for index, (algorithm, own) in enumerate(zip(study.algorithms.values(), stored.values(), strict=True)):
            metric = study.report.metric or ("rmsve" if "rmsve" in own else "average_reward")
            if metric not in own:
                continue
            with contextlib.suppress(NotCovered):
                best = select(algorithm, compare.best_cell(compare.scores(own, metric, study.report.score), metric))
                yield str(index), gj.theory.mean_path(study.problem, best, steps=own.attrs["steps"], at=own.step.values)


def _moments(problem: gj.Problem, algorithm: Learner) -> xr.Dataset | None:
    """The exact ones if there are any, and else those of first order."""
    for predict in (gj.theory.stationary_moments, gj.theory.gaussian_moments):
        with contextlib.suppress(NotCovered):
            return predict(problem, algorithm)[["theta_mean", "theta_cov", "bias"]]
    return None


def _stability(problem: Any, algorithm: Any) -> Iterator[tuple[str, xr.Dataset]]:
    """The spectral radius over the study's (α, β) plane, on a fine grid if the problem is small."""
    subject = Subject.of(problem, algorithm)
    rates = subject.constant_stepsizes("the stability region")
    if rates[1] is None or subject.sweep_of(subject.aim).dims or len(Sweep.of(rates).dims) != 2:
        return
    count = 60 if problem.n_states * problem.n_features**2 <= 20 else 12
    alpha, beta = (
        gj.axis(name, np.geomspace(np.asarray(rate).min() / 1.5, np.asarray(rate).max() * 1.5, count))
        for name, rate in zip(("alpha", "beta"), rates, strict=True)
    )
    if problem.n_states * problem.n_features**2 <= 2000:
        plane = algorithm._with(alpha=alpha, beta=beta, eta=None, theta0=None, x0=None)
        yield "stability", gj.theory.stationary_moments(problem, plane)[["spectral_radius"]]


def check(path: Path, overrides: dict[str, int]) -> str:
    study = study_file.read(path, overrides)
    with study_file.located(path):
        experiments = _experiments(study)
    seconds = 0.0
    size = 0
    runs = 0
    explanations: dict[str | None, Explanation] = {}
    for experiment in experiments:
        runners = in_memory.runners_for(experiment)
        results.frame(experiment, results.variables(runners), "")
        for name, runner in runners.items():
            started = time.perf_counter()
            explanation = Explanation.of(runner, devices.workers()[0])
            explanations.setdefault(name, dataclasses.replace(explanation, algorithm=name or explanation.algorithm))
            seconds += time.perf_counter() - started + _estimated_seconds(runner)
            size += explanation.result_bytes
            runs += runner.job.sweep.size * len(runner.job.seeds)
    first = experiments[0].instances.first
    evaluators = study.algorithms.values() if isinstance(first, gj.Problem) else ()
    theorems = [repr(gj.theory.check(first, each)) for each in evaluators]
    estimate = (
        f"{runs:,} runs and {sum(each.updates for each in experiments):.3g} updates: about "
        f"{datetime.timedelta(seconds=max(1, round(seconds)))} (h:mm:ss) on this machine, "
        f"and {format_bytes(size)} on disk."
    )
    return "\n\n".join([f"{path} is valid: {study.title}", *theorems, *map(repr, explanations.values()), estimate])


def _estimated_seconds(runner: Runner) -> float:
    """A moment of the first piece, scaled up to the job."""
    workers = devices.workers()
    piece = tasks.cut(runner)[0]
    runner.prepare(workers[0])
    progress = tasks.Progress.fresh(runner, piece)
    started = time.perf_counter()
    for _ in progress.advance(runner, piece, workers[0]):
        if time.perf_counter() - started > TRIAL_SECONDS:
            break
    busy = min(len(workers), runner.tiling.count(runner.job))
    return (time.perf_counter() - started) * runner.job.updates / max(progress.updates, 1) / busy


def status(out: Path) -> str:
    manifest = loading.existing_manifest(folder := Folder(out))
    facts = "".join(f"\n  {key}: {manifest[key]}" for key in ("problem", "algorithm", "steps") if key in manifest)
    seeds = sum(len(plan.seeds) for plan in folder.plans())
    return f"{out}: {loading.progress(folder)}{facts}" + (f"\n  seeds: {seeds:,}" if seeds else "")

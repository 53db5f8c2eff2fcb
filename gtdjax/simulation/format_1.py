"""Recognising a plan of format 1, which holds no keys of its settings and no record of its users' code."""

import dataclasses
from collections.abc import Callable

import numpy as np
import xarray as xr

from gtdjax.core import datasets
from gtdjax.engine import threads
from gtdjax.simulation import code_checks, in_memory, results
from gtdjax.simulation.recognition import ESTIMATE, Recognition, is_same_estimate
from gtdjax.storage import pieces
from gtdjax.storage.folder import Folder
from gtdjax.storage.plans import Holding, StoredPlan

TOLERANCE = 1e-9


def differences(folder: Folder, plan: StoredPlan, on_seeds: Callable[[np.ndarray], Recognition]) -> list[str]:
    """The parts of the study in which the plan differs."""
    recognition = on_seeds(plan.seeds)
    experiment = recognition.experiment
    # The fingerprint of a part with users' code cannot be worked out again.
    with_code = sorted({name for job in experiment.jobs.values() for name in code_checks.code_keys(job)})
    if certain := [name for name in recognition.changed_parts(plan) if name not in with_code]:
        return certain
    if "theta_opt" in plan.frame:
        found = results.reference_values(experiment).get("theta_opt")
        if found is None or not is_same_estimate(plan.frame.theta_opt, found):
            return [ESTIMATE]
    return with_code if with_code and not _reproduces(folder, plan, on_seeds) else []


def _reproduces(folder: Folder, plan: StoredPlan, on_seeds: Callable[[np.ndarray], Recognition]) -> bool:
    """Whether the experiment has the plan's labels, and gives the stored values of one seed in each block."""
    firsts: dict[tuple[int, int], Holding] = {}
    for piece in plan.holdings:
        block = (piece.algorithm, int(piece.settings[0]))
        if block not in firsts and pieces.fault_of(folder, piece) is None:
            firsts[block] = piece
    seeds = np.unique([piece.seed_values[0] for piece in firsts.values()] or plan.seeds[:1])
    experiment = on_seeds(seeds).experiment
    untiled = dataclasses.replace(experiment, request=dataclasses.replace(experiment.request, tile=None))
    with threads.progress_bar(None) as bar:
        result = in_memory.run([untiled], bar)[0]
    labels = plan.frame.sel(seed=seeds).coords
    if result.attrs["algorithm"] != plan.frame.attrs["algorithm"] or set(plan.variables) - set(result):
        return False
    if set(labels) != set(result.coords) or not all(_same(labels[name].values, result[name].values) for name in labels):
        return False
    return all(_holds(result, folder, plan, piece) for piece in firsts.values())


def _holds(result: xr.Dataset, folder: Folder, plan: StoredPlan, piece: Holding) -> bool:
    own = plan.algorithms[piece.algorithm]
    contents = pieces.read(folder, piece, plan.variables)
    assert contents is not None
    runs = (result if own.name is None else datasets.one_algorithm(result, own.name)).sel(seed=piece.seed_values[0])
    found = {name: runs[name].transpose(*own.axes, ...).values for name in plan.variables}
    return all(
        _same(stored[:, 0], found[name].reshape(len(own.blocks), *found[name].shape[len(own.axes) :])[piece.settings])
        for name, stored in contents.arrays.items()
    )


def _same(stored: np.ndarray, found: np.ndarray) -> bool:
    if stored.shape != found.shape or stored.dtype.kind != "f":
        return np.array_equal(stored, found)
    tolerance = max(TOLERANCE, 1000 * float(np.finfo(stored.dtype).eps))
    typical = np.abs(stored[np.isfinite(stored)])
    return np.allclose(stored, found, tolerance, tolerance * np.median(typical) if typical.size else 0, equal_nan=True)

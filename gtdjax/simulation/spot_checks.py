"""Recognising a plan that holds no record of its users' code, as release 0.1 wrote them, by running a seed again."""

import dataclasses
from collections.abc import Callable

import numpy as np
import xarray as xr

from gtdjax.engine import threads
from gtdjax.simulation import in_memory
from gtdjax.simulation.experiment import Experiment
from gtdjax.storage import files
from gtdjax.storage.folder import Folder, PieceEntry, StoredPlan

TOLERANCE = 1e-9


def reproduces(folder: Folder, plan: StoredPlan, experiment_for: Callable[[np.ndarray], Experiment]) -> bool:
    """Whether the experiment has the plan's labels, and gives the stored values of one seed in each block."""
    firsts: dict[tuple[int, int], PieceEntry] = {}
    for piece in plan.pieces:
        block = (piece.algorithm, int(piece.settings[0]))
        if block not in firsts and folder.is_finished(piece):
            firsts[block] = piece
    seeds = np.unique([plan.seeds_of(piece)[0] for piece in firsts.values()] or plan.seeds[:1])
    experiment = experiment_for(seeds)
    untiled = dataclasses.replace(experiment, request=dataclasses.replace(experiment.request, tile=None))
    with threads.progress_bar(None) as bar:
        result = in_memory.run(untiled, bar)
    labels = plan.frame.sel(seed=seeds).coords
    if result.attrs["algorithm"] != plan.frame.attrs["algorithm"] or set(plan.details["variables"]) - set(result):
        return False
    if set(labels) != set(result.coords) or not all(_same(labels[name], result[name]) for name in labels):
        return False
    return all(_holds(result, folder, plan, piece) for piece in firsts.values())


def _holds(result: xr.Dataset, folder: Folder, plan: StoredPlan, piece: PieceEntry) -> bool:
    own = plan.details["algorithms"][piece.algorithm]
    stored = files.read_dataset(folder.piece_path(piece)).isel(seed=0)
    cells = np.unravel_index(piece.settings, [result.sizes[dim] for dim in own["axes"]] or [1])
    index: dict[str, int | xr.DataArray] = dict.fromkeys(plan.details["run_dims"][:-1], 0)
    index |= {dim: xr.DataArray(cell, dims="setting") for dim, cell in zip(own["axes"], cells, strict=False)}
    if own["name"] is not None:
        index["algorithm"] = piece.algorithm
    found = result.sel(seed=stored.seed.item()).isel(index)
    return all(_same(stored[name], found[name].variable.set_dims(stored[name].sizes)) for name in stored.data_vars)


def _same(stored: xr.DataArray, found: xr.DataArray | xr.Variable) -> bool:
    if stored.shape != found.shape or stored.dtype.kind != "f":
        return np.array_equal(stored, found)
    tolerance = max(TOLERANCE, 1000 * float(np.finfo(stored.dtype).eps))
    typical = np.abs(stored.values[np.isfinite(stored.values)])
    return np.allclose(stored, found, tolerance, tolerance * np.median(typical) if typical.size else 0, equal_nan=True)

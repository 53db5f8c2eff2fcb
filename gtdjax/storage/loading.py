"""``load``: a stored result as one Dataset."""

import dataclasses
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

from gtdjax.core import datasets, memory
from gtdjax.core.sweeps import Sweep
from gtdjax.storage import files
from gtdjax.storage.folder import Folder, PieceEntry, StoredPlan

EAGER_SHARE = 0.25
"""A result is read at once if it takes at most this share of the free memory."""

COMPLETE = "complete"


def load(out: Any, *, algorithm: str | None = None, partial: bool = False, lazy: bool | None = None) -> xr.Dataset:
    """The result stored in the folder ``out``. Nothing in it is executed or unpickled.

    Args:
        algorithm: load only this one of several named algorithms, with just its own axes.
        partial: of an unfinished study, load the seeds that are finished in every setting.
        lazy: read values only as they are used. By default, a result that is large for the memory is lazy.
    """
    folder = Folder(out)
    if existing_manifest(folder)["kind"] == "limits":
        if (report := progress(folder)) != COMPLETE and not (partial and (folder.path / "limits.nc").exists()):
            raise ValueError(f"{folder.path} is unfinished: {report}. Run the study again to finish it")
        return files.read_dataset(folder.path / "limits.nc")
    if not (plans := folder.plans()):
        raise ValueError(f"{folder.path} has lost its folder plans, without which its pieces cannot be placed")
    seeds = np.concatenate([plan.seeds for plan in plans])
    lacking = [plan.seeds_of(piece) for plan in plans for piece in folder.missing(plan)]
    if not lacking:
        return assemble(folder, plans, seeds, algorithm, lazy)
    finished, report = seeds[~np.isin(seeds, np.concatenate(lacking))], progress(folder)
    if not (partial and finished.size):
        choice = f", or pass partial=True for the {finished.size:,} finished seeds" if finished.size else ""
        raise ValueError(f"{folder.path} is unfinished: {report}. Run the study again to finish it{choice}")
    return assemble(folder, plans, finished, algorithm, lazy).assign_attrs(unfinished=report)


def existing_manifest(folder: Folder) -> dict[str, Any]:
    if (manifest := folder.manifest()) is None:
        raise ValueError(f"{folder.path} holds no result of gtdjax: it has no manifest.json")
    return manifest


def progress(folder: Folder) -> str:
    """What is missing, in words, or "complete"."""
    if (manifest := existing_manifest(folder))["kind"] == "limits":
        parts = folder.parts(manifest)
        left = sum(part.manifest() is None or progress(part) != COMPLETE for part in parts)
        done = COMPLETE if (folder.path / "limits.nc").exists() else "the runs are finished but not yet analysed"
        return f"{left} of {len(parts)} stepsizes α lack runs" if left else done
    plans = folder.plans()
    missing = [(plan, piece) for plan in plans for piece in folder.missing(plan)]
    if not missing:
        return COMPLETE
    pieces = [piece for plan in plans for piece in plan.pieces]
    seeds = np.unique(np.concatenate([plan.seeds_of(piece) for plan, piece in missing]))
    names = dict.fromkeys(plan.details["algorithms"][piece.algorithm]["name"] for plan, piece in missing)
    begun = sum(folder.checkpoint_path(piece).exists() for _, piece in missing)
    return (
        f"{sum(piece.runs for _, piece in missing):,} of {sum(piece.runs for piece in pieces):,} runs are missing "
        f"({len(missing):,} of {len(pieces):,} pieces{f', {begun} of them begun' if begun else ''}), "
        f"for {len(seeds):,} seeds from {seeds[0]} to {seeds[-1]}"
        + ("" if None in names else f", in {', '.join(names)}")
    )


def assemble(
    folder: Folder, plans: list[StoredPlan], seeds: np.ndarray, algorithm: str | None = None, lazy: bool | None = None
) -> xr.Dataset:
    """The result for ``seeds``, whose pieces must be finished."""
    stored: Any = _Stored(Folder(folder.path.absolute()), plans, seeds)
    result = xr.open_dataset(stored, engine=_Backend, cache=False).drop_encoding()
    result = result if algorithm is None else datasets.one_algorithm(result, algorithm)
    return result if (result.nbytes > EAGER_SHARE * memory.available() if lazy is None else lazy) else result.load()


@dataclasses.dataclass(frozen=True)
class _Stored:
    folder: Folder
    plans: list[StoredPlan]
    seeds: np.ndarray


class _Backend(BackendEntrypoint):
    def open_dataset(self, stored: Any, *, drop_variables: Any = None) -> xr.Dataset:
        frames, details = [plan.frame for plan in stored.plans], stored.plans[0].details
        frame = xr.concat(frames, "seed", data_vars="minimal", coords="minimal", compat="override", join="override")
        frame = frame.sel(seed=stored.seeds).assign_attrs(seeds=len(stored.seeds))
        runs = {dim: frame.sizes[dim] for dim in details["run_dims"]}
        names = (*details["variables"], "diverged")
        arrays = {name: indexing.LazilyIndexedArray(_PieceArray(stored, name, runs)) for name in names}
        return datasets.filled(frame, runs, details["variables"], arrays)


class _PieceArray(BackendArray):
    """One variable, read from just the pieces that an index touches."""

    def __init__(self, stored: _Stored, name: str, runs: dict[str, int]) -> None:
        details = stored.plans[0].details
        self.stored, self.runs, self.name = stored, runs, "diverged_at" if name == "diverged" else name
        self.shape = (*runs.values(), *details["variables"][self.name].values())
        self.dtype = np.dtype(bool if name == "diverged" else details["dtypes"][name])

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        picks = [np.arange(size)[part] for size, part in zip(self.shape, key, strict=True)]
        shape, picks = [len(pick) for pick in picks if pick.ndim], list(map(np.atleast_1d, picks))
        chosen = dict(zip(self.runs, picks, strict=False))
        algorithms, seeds = chosen.pop("algorithm", np.zeros(1, int)), self.stored.seeds[chosen.pop("seed")]
        sweep, inner = Sweep({dim: np.arange(self.runs[dim]) for dim in chosen}), picks[len(self.runs) :]
        cells = np.arange(sweep.size).reshape(sweep.shape)[np.ix_(*chosen.values())].ravel()
        values = np.empty((len(algorithms), len(cells), len(seeds), *map(len, inner)), self.dtype)
        for plan in self.stored.plans:
            places = plan.frame.indexes["seed"].get_indexer(seeds)
            for slot, algorithm in enumerate(algorithms):
                settings = sweep.cells_of(sweep.only(plan.details["algorithms"][algorithm]["axes"]))[cells]
                for piece in (piece for piece in plan.pieces if piece.algorithm == algorithm):
                    self._copy(piece, settings, places, inner, values[slot])
        return values.reshape(shape)

    def _copy(self, piece: PieceEntry, settings: np.ndarray, places: np.ndarray, inner: list, into: np.ndarray) -> None:
        columns = np.flatnonzero((places >= piece.seeds.start) & (places < piece.seeds.stop))
        rows = np.flatnonzero(np.isin(settings, piece.settings)) if columns.size else columns
        if not rows.size:
            return
        try:
            with self.stored.folder.open_piece(piece) as file:
                block = file[self.name][()]
        except (OSError, KeyError) as error:
            path = self.stored.folder.piece_path(piece)
            raise ValueError(f"{path} cannot be read; delete it and run the study again to recompute it") from error
        for axis, pick in enumerate(inner, 2):
            block = block if np.array_equal(pick, np.arange(block.shape[axis])) else block.take(pick, axis)
        block = block[np.ix_(np.searchsorted(piece.settings, settings[rows]), places[columns] - piece.seeds.start)]
        into[np.ix_(rows, columns)] = block >= 0 if self.dtype == bool else block

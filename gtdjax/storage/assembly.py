"""The pieces of a simulation as one Dataset."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import numpy as np
import xarray as xr

from gtdjax.core import datasets, resources, views
from gtdjax.storage import pieces
from gtdjax.storage.folder import Folder
from gtdjax.storage.plans import Holding, StoredPlan
from gtdjax.storage.seals import Unsound

EAGER_SHARE = 0.25
"""A result is read at once if it takes at most this share of the free memory."""


def assemble(
    folder: Folder, plans: list[StoredPlan], seeds: np.ndarray, algorithm: str | None = None, lazy: bool | None = None
) -> xr.Dataset:
    """The result of ``plans``, which are at one stage, for ``seeds``, whose pieces must be finished."""
    first = plans[0]
    frames = [plan.frame for plan in plans]
    frame = xr.concat(frames, "seed", data_vars="minimal", coords="minimal", compat="override", join="override")
    frame = frame.sel(seed=seeds).assign_attrs(seeds=len(seeds))
    stored = {own.name: _Runs(folder, plans, index, seeds) for index, own in enumerate(first.algorithms)}
    wanted = [name for name in stored if algorithm in (None, name)]
    if lazy is None:
        lazy = sum(stored[name].bytes for name in wanted) > EAGER_SHARE * resources.free_memory()
    arrays = {name: runs.lazily() if lazy or name not in wanted else runs.whole() for name, runs in stored.items()}
    axes = {own.name: own.axes for own in first.algorithms}
    if algorithm is None:
        return datasets.filled(frame, axes, first.variables, arrays, lazy)
    own = datasets.one_algorithm(datasets.filled(frame, axes, first.variables, arrays, lazy=True), algorithm)
    return own if lazy else own.load()


@dataclasses.dataclass(frozen=True)
class _Runs:
    """Of one algorithm, with the dimensions (own axes, seed, those of one run)."""

    folder: Folder
    plans: list[StoredPlan]
    algorithm: int
    seeds: np.ndarray

    @property
    def grid(self) -> tuple[int, ...]:
        plan = self.plans[0]
        return tuple(plan.frame.sizes[dim] for dim in plan.algorithms[self.algorithm].axes)

    def shape(self, name: str) -> tuple[int, ...]:
        return (*self.grid, len(self.seeds), *self.plans[0].variables[name].values())

    @property
    def bytes(self) -> int:
        return sum(math.prod(self.shape(name)) * np.dtype(kind).itemsize for name, kind in self.plans[0].dtypes.items())

    def whole(self) -> dict[str, views.Values]:
        inner = {name: [np.arange(size) for size in sizes.values()] for name, sizes in self.plans[0].variables.items()}
        found = self.read(np.arange(math.prod(self.grid)), self.seeds, inner)
        return {name: values.reshape(self.shape(name)) for name, values in found.items()}

    def lazily(self) -> dict[str, views.Values]:
        return {name: _Variable(self, name).lazily() for name in self.plans[0].variables}

    def read(
        self, settings: np.ndarray, seeds: np.ndarray, inner: Mapping[str, list[np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """(setting, seed, …) of some variables, at the positions ``inner`` within a run, from just their pieces."""
        dtypes = self.plans[0].dtypes
        values = {name: np.empty((len(settings), len(seeds), *map(len, inner[name])), dtypes[name]) for name in inner}

        def copy(piece: Holding, places: np.ndarray) -> None:
            columns = np.flatnonzero((places >= piece.seeds.start) & (places < piece.seeds.stop))
            rows = np.flatnonzero(np.isin(settings, piece.settings)) if columns.size else columns
            if not rows.size:
                return
            order = np.argsort(piece.settings)
            own_rows = order[np.searchsorted(piece.settings, settings[rows], sorter=order)]
            own_runs = views.box(own_rows, places[columns] - piece.seeds.start)
            for name, block in self._contents(piece, list(inner)).items():
                for axis, pick in enumerate(inner[name], 2):
                    block = block[(*[slice(None)] * axis, views.sliced(pick))]
                values[name][views.box(rows, columns)] = block[own_runs]

        for plan in self.plans:
            own = [piece for piece in plan.holdings if piece.algorithm == self.algorithm]
            pieces.for_each(functools.partial(copy, places=plan.frame.indexes["seed"].get_indexer(seeds)), own)
        return values

    def _contents(self, piece: Holding, names: list[str]) -> dict[str, np.ndarray]:
        try:
            if (contents := pieces.read(self.folder, piece, names)) is not None:
                return contents.arrays
            fault = f"{self.folder.path / pieces.file_name(piece)} is missing"
        except Unsound as error:
            fault = error.fault
        raise ValueError(f"{fault}. Run the study again to compute it")


class _Variable(views.View):
    def __init__(self, runs: _Runs, name: str) -> None:
        super().__init__(runs.shape(name), np.dtype(runs.plans[0].dtypes[name]))
        self.runs = runs
        self.name = name

    def read(self, picks: list[np.ndarray]) -> np.ndarray:
        grid = self.runs.grid
        seeds, *inner = picks[len(grid) :]
        settings = np.arange(math.prod(grid)).reshape(grid)[np.ix_(*picks[: len(grid)])].ravel()
        return self.runs.read(settings, self.runs.seeds[seeds], {self.name: inner})[self.name]

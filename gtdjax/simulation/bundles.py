"""Many pieces as one job. A piece is cut for a CPU core, and a GPU is busy only with hundreds at once."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gtdjax.engine.job import Job
from gtdjax.engine.runner import Piece
from gtdjax.storage.plans import Holding

MOST_BYTES = 2**30
"""Of a bundle's results, which are in memory until all of it is finished."""


@dataclasses.dataclass(frozen=True)
class Bundle:
    """Pieces of one algorithm. ``settings`` and ``seeds`` are those of the job that any of them holds, ascending."""

    holdings: tuple[Holding, ...]

    @functools.cached_property
    def settings(self) -> np.ndarray:
        return np.unique(np.concatenate([each.settings for each in self.holdings]))

    @functools.cached_property
    def seeds(self) -> np.ndarray:
        return np.unique(np.concatenate(list({each.seeds for each in self.holdings})))

    @property
    def runs(self) -> int:
        return sum(each.runs for each in self.holdings)

    def job(self, whole: Job) -> Job:
        return dataclasses.replace(whole.on_seeds(self.seeds), chosen=self.settings)

    @property
    def piece(self) -> Piece:
        """All of its ``job``."""
        return Piece(self.settings, range(len(self.seeds)))

    def place(self, holding: Holding) -> tuple[np.ndarray, slice]:
        """Where a piece's runs stand in the bundle's arrays, with its settings in ascending order."""
        first = int(np.searchsorted(self.seeds, holding.seeds.start))
        return np.searchsorted(self.settings, np.sort(holding.settings)), slice(first, first + len(holding.seeds))


def bundled(holdings: Sequence[Holding], most_runs: int, fewest: int) -> Iterator[Bundle]:
    """Boxes of settings × seeds that hold each piece once: at least ``fewest``, if there are so many pieces."""
    most_runs = min(most_runs, math.ceil(sum(each.runs for each in holdings) / fewest))
    rows = collections.defaultdict(list)
    for holding in holdings:
        rows[holding.seeds].append(holding)
    columns = collections.defaultdict(list)
    for row in rows.values():
        for part in _chunks([Bundle((each,)) for each in row], most_runs):
            columns[part.settings.tobytes()].append(part)
    for column in columns.values():
        yield from _chunks(column, most_runs)


def _chunks(parts: list[Bundle], most_runs: int) -> Iterator[Bundle]:
    count = min(len(parts), math.ceil(sum(each.runs for each in parts) / most_runs))
    for chosen in np.array_split(np.arange(len(parts)), count):
        yield Bundle(tuple(holding for index in chosen for holding in parts[index].holdings))

"""The state of each run as a row of bytes, which does not depend on the tile that the run was in."""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax
import numpy as np

from gtdjax.engine.tile import Run
from gtdjax.engine.tiling import Tiling

MEANING = 1
"""Raise this when a state keeps its shapes but means something else, so that stored states are not used."""


@dataclasses.dataclass(frozen=True)
class Packing:
    """``run`` holds the shapes of one tile, each of which ends in two lane axes."""

    run: Run
    tiling: Tiling

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [math.prod(leaf.shape[:-2]) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.run)]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @functools.cached_property
    def layout(self) -> str:
        """Rows can be unpacked only where this is the same."""
        leaves = jax.tree.leaves_with_path(self.run)
        fields = (f"{jax.tree_util.keystr(path)} {leaf.dtype.str}{list(leaf.shape[:-2])}" for path, leaf in leaves)
        return "; ".join((str(MEANING), *fields))

    def pack(self, runs: Run, tiles: int) -> np.ndarray:
        """(tile, setting, seed, byte), of the first ``tiles``."""
        packed = np.empty((tiles, self.tiling.settings, self.tiling.seeds, self.size), np.uint8)
        for leaf, columns in zip(jax.tree.leaves(runs), self._split(packed), strict=True):
            by_run = np.moveaxis(np.asarray(leaf)[:tiles], self.tiling.lane_axes, (2, 1))
            columns[...] = np.ascontiguousarray(by_run.reshape(*by_run.shape[:3], -1)).view(np.uint8)
        return packed

    def unpack(self, packed: np.ndarray) -> Run:
        shapes, structure = jax.tree.flatten(self.run)
        leaves = []
        for like, columns in zip(shapes, self._split(packed), strict=True):
            # What the lanes of a tile share is taken from the first.
            seeds, settings = (like.shape[axis] for axis in self.tiling.lane_axes)
            values = np.ascontiguousarray(columns[:, :settings, :seeds]).view(like.dtype)
            by_run = values.reshape(*values.shape[:3], *like.shape[:-2])
            leaves.append(np.moveaxis(by_run, (2, 1), self.tiling.lane_axes))
        return jax.tree.unflatten(structure, leaves)

    def clear_totals(self, packed: np.ndarray, names: Collection[str]) -> None:
        """Put the totals of some probes back to their start."""
        columns = jax.tree.unflatten(jax.tree.structure(self.run), self._split(packed))
        for total in jax.tree.leaves([columns.totals[name] for name in names]):
            total[...] = 0

    def _split(self, packed: np.ndarray) -> list[np.ndarray]:
        return np.split(packed, np.cumsum(self._sizes)[:-1], -1)

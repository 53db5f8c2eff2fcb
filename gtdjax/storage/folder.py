"""The folder of a stored result: its manifest, its plans and which of their pieces are finished.

A plan fixes how some seeds are cut into pieces. Asking for more seeds adds a plan. Plans never change, so
processes that share a folder agree without locks.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import xarray as xr

from gtdjax.storage import files

FORMAT = 1


class PieceEntry(NamedTuple):
    """A file, which holds these ``settings`` (flat indices) of one algorithm on these ``seeds`` (positions)."""

    name: str
    algorithm: int
    settings: np.ndarray
    seeds: range

    @property
    def runs(self) -> int:
        return len(self.settings) * len(self.seeds)


@dataclasses.dataclass(frozen=True)
class StoredPlan:
    """``frame`` holds the result's labels for this plan's seeds. ``details`` is described in docs/storage.md."""

    number: int
    frame: xr.Dataset
    details: dict[str, Any]
    setting_blocks: list[np.ndarray]

    @functools.cached_property
    def seeds(self) -> np.ndarray:
        return self.frame.seed.values

    def seeds_of(self, piece: PieceEntry) -> np.ndarray:
        return self.seeds[piece.seeds.start : piece.seeds.stop]

    @functools.cached_property
    def pieces(self) -> list[PieceEntry]:
        entries = []
        for index, (own, blocks) in enumerate(zip(self.details["algorithms"], self.setting_blocks, strict=True)):
            order = np.argsort(blocks, kind="stable")
            groups = np.split(order, np.cumsum(np.bincount(blocks))[:-1])
            for row, first in enumerate(range(0, len(self.seeds), own["seeds_per_piece"])):
                seeds = range(len(self.seeds))[first : first + own["seeds_per_piece"]]
                names = (f"{self.number}-{index}-{row}-{block}" for block in range(len(groups)))
                entries += [PieceEntry(name, index, group, seeds) for name, group in zip(names, groups, strict=True)]
        return entries


class Folder:
    def __init__(self, path: Any) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, but a result is stored in a folder")

    def manifest(self) -> dict[str, Any] | None:
        path = self.path / "manifest.json"
        if not path.exists():
            return None
        try:
            manifest = json.loads(path.read_bytes())
            newer = manifest["gtdjax_format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a manifest of gtdjax, or is damaged") from None
        if newer:
            raise ValueError(f"{self.path} has format {manifest['gtdjax_format']}, which needs a newer gtdjax")
        return manifest

    def add_manifest(self, kind: str, description: dict[str, Any]) -> None:
        text = json.dumps({"gtdjax_format": FORMAT, "kind": kind, **description}, indent=2, ensure_ascii=False)
        if self.manifest() is None:
            files.write(self.path / "manifest.json", f"{text}\n".encode(), replace=False)

    def refuse(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.path} holds a different study: {difference}. Choose another folder, or delete this one"
        )

    def plans(self) -> list[StoredPlan]:
        paths = itertools.takewhile(Path.exists, map(self._plan_path, itertools.count()))
        return [self._read_plan(number, path) for number, path in enumerate(paths)]

    def _plan_path(self, number: int) -> Path:
        return self.path / "plans" / f"{number}.nc"

    @staticmethod
    def _read_plan(number: int, path: Path) -> StoredPlan:
        stored = files.read_dataset(path)
        details = json.loads(stored.attrs["plan"])
        names = [f"_block_{index}" for index in range(len(details["algorithms"]))]
        frame = stored.drop_vars(names)
        frame.attrs = details["attributes"]
        return StoredPlan(number, frame, details, [stored[name].values for name in names])

    def add_plan(self, plan: StoredPlan) -> None:
        """Unless another process has added a plan of this number first."""
        blocks = {f"_block_{index}": (f"_setting_{index}", each) for index, each in enumerate(plan.setting_blocks)}
        stored = plan.frame.assign(blocks)
        stored.attrs = {"plan": json.dumps(plan.details | {"attributes": plan.frame.attrs})}
        files.write_dataset(self._plan_path(plan.number), stored, replace=False)

    def piece_path(self, piece: PieceEntry) -> Path:
        return self.path / "pieces" / f"{piece.name}.nc"

    def checkpoint_path(self, piece: PieceEntry) -> Path:
        return self.path / "checkpoints" / f"{piece.name}.npz"

    def open_piece(self, piece: PieceEntry) -> h5py.File:
        # A finished piece never changes, and many cluster file systems have no locks.
        return h5py.File(self.piece_path(piece), "r", locking=False)

    def is_finished(self, piece: PieceEntry) -> bool:
        """HDF5 records a file's length, so a truncated piece fails to open."""
        try:
            with self.open_piece(piece) as file:
                return file["diverged_at"].shape == (len(piece.settings), len(piece.seeds))
        except (OSError, KeyError):
            return False

    def missing(self, plan: StoredPlan, seeds: np.ndarray | None = None) -> Iterator[PieceEntry]:
        """The unfinished pieces, or those of them that hold any of ``seeds``."""
        wanted = np.ones(len(plan.seeds), bool) if seeds is None else np.isin(plan.seeds, seeds)
        needed = (piece for piece in plan.pieces if wanted[piece.seeds.start : piece.seeds.stop].any())
        return (piece for piece in needed if not self.is_finished(piece))

    def parts(self, manifest: dict[str, Any]) -> list["Folder"]:
        """The simulations of a limit study, one for each α."""
        return [Folder(self.path / f"alpha-{index}") for index in range(manifest["parts"])]

"""Pieces as self-contained tasks, whose state can be checkpointed or sent to another machine."""

import dataclasses
import io
import time
import zipfile
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

import gtdjax
from gtdjax.engine.runner import Cursor, Piece, Runner, Target

PIECE_SECONDS = 1.0
PIECE_BYTES = 2**25
FEWEST_PIECES, MOST_PIECES = 16, 10_000
CHECKPOINT_SECONDS = 3.0


def cut(runner: Runner) -> list[Piece]:
    """Pieces of about a second each, as far as their size and number allow."""
    tiles = runner.tiling.count(runner.job)
    by_time = min(PIECE_SECONDS / runner.tile_seconds, tiles / FEWEST_PIECES)
    by_size = PIECE_BYTES / (runner.bytes_per_run * runner.tiling.runs)
    return runner.pieces(max(1, int(min(max(by_time, tiles / MOST_PIECES), by_size))))


@dataclasses.dataclass
class Progress:
    """A piece's arrays (setting, seed, …), with the settings in ascending order, and how far they are filled."""

    arrays: dict[str, np.ndarray]
    cursor: Cursor
    updates: int = 0

    @classmethod
    def fresh(cls, runner: Runner, piece: Piece) -> "Progress":
        return cls(runner.allocate(len(runner.settings(piece)), len(piece.seeds)), Cursor())

    def advance(self, runner: Runner, piece: Piece, device: jax.Device) -> Generator[int]:
        rows, settings = np.zeros(runner.job.sweep.size, int), runner.settings(piece)
        rows[settings] = np.arange(len(settings))
        for updates in runner.run(piece, Target(self.arrays, rows, piece.seeds.start), self.cursor, device):
            self.updates += updates
            yield updates

    def to_bytes(self, runner: Runner) -> bytes:
        cursor, buffer = self.cursor, io.BytesIO()
        contents: dict[str, Any] = {f"value_{index}": array for index, array in enumerate(self.arrays.values())}
        contents |= {f"run_{index}": np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(cursor.runs))}
        np.savez(
            buffer, layout=_layout(runner), place=[cursor.tiles, cursor.step, cursor.stops, self.updates], **contents
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes | None, runner: Runner, piece: Piece) -> "Progress":
        """A fresh start if there is no checkpoint, or it is damaged or laid out for another kernel."""
        try:
            with np.load(io.BytesIO(data or b""), allow_pickle=False) as stored:
                if stored["layout"] != _layout(runner):
                    return cls.fresh(runner, piece)
                tiles, step, stops, updates = stored["place"].tolist()
                leaves, structure = jax.tree.flatten(runner.program.run)
                kept = (stored[f"run_{index}"] for index in range(len(leaves)))
                runs = None if step < 0 else jax.tree.unflatten(structure, kept)
                arrays = {name: stored[f"value_{index}"] for index, name in enumerate(runner.shapes())}
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile):
            return cls.fresh(runner, piece)
        return cls(arrays, Cursor(tiles, step, stops, runs), updates)


def _layout(runner: Runner) -> str:
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(runner.program.run)]
    shapes = [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(runner.program.arguments[3])]
    return repr((gtdjax.__version__, names, runner.tiling, runner.tiles_per_call, shapes))


class Sink(Protocol):
    """Where one piece goes."""

    def checkpoint(self) -> bytes | None: ...

    def keep(self, checkpoint: bytes) -> None: ...

    def finish(self, arrays: dict[str, np.ndarray]) -> None: ...


class Task(NamedTuple):
    runner: Runner
    piece: Piece
    sink: Sink

    @property
    def updates(self) -> int:
        return len(self.runner.settings(self.piece)) * len(self.piece.seeds) * self.runner.job.steps


def run_here(task: Task, device: jax.Device) -> Generator[int]:
    """Run a task, with a checkpoint every few seconds and another if it is stopped."""
    progress, due = Progress.from_bytes(task.sink.checkpoint(), task.runner, task.piece), CHECKPOINT_SECONDS
    yield progress.updates
    last = time.monotonic()
    try:
        for updates in progress.advance(task.runner, task.piece, device):
            if (now := time.monotonic()) - last > due:
                task.sink.keep(progress.to_bytes(task.runner))
                # On a slow disk, checkpoints are spaced out so that they take at most a twentieth of the time.
                last = time.monotonic()
                due = max(CHECKPOINT_SECONDS, 20 * (last - now))
            yield updates
    except GeneratorExit:
        task.sink.keep(progress.to_bytes(task.runner))
        raise
    task.sink.finish(progress.arrays)

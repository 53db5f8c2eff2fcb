"""Running a job's tiles, a short call at a time, so that it can report, stop and resume."""

import dataclasses
import math
import threading
import time
from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np

from gtdjax.engine import compilation, operands, slow_paths
from gtdjax.engine.job import Job
from gtdjax.engine.kernel import Call, Plan
from gtdjax.engine.tile import Readings, Run

CALL_SECONDS = 0.2
FIRST_CALL_SECONDS = 0.02
"""By the model of the tiling. Later calls are timed. The length of a call changes no result."""

_compiling = threading.RLock()


class Piece(NamedTuple):
    """A box of tiles: some of the job's tiles of settings, on some of its seeds (by position)."""

    setting_tiles: range
    seeds: range


@dataclasses.dataclass
class Cursor:
    """How far a piece has come: whole tiles, and then the step and stops of those in ``runs``."""

    tiles: int = 0
    step: int = -1
    stops: int = 0
    runs: Run | None = None


class Target(NamedTuple):
    """Arrays (row, seed, …) to fill. ``rows`` maps settings to rows, and ``first_seed`` is the first column's seed."""

    arrays: dict[str, np.ndarray]
    rows: np.ndarray
    first_seed: int = 0


class Prepared(NamedTuple):
    """A kernel, and the arguments on its device that all tiles share."""

    compiled: jax.stages.Compiled
    tables: tuple[jax.Array, ...]
    constant: tuple[jax.Array, ...]
    blank_runs: Run


class Runner:
    """A job with its tiling. Compilation waits until ``prepare`` or the first piece."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job = job
        self.tiling = plan.tiling
        self.setting_tiles = plan.tiling.setting_tiles(job)
        self._padded_settings = np.array([np.resize(tile, plan.tiling.settings) for tile in self.setting_tiles])
        structure, self._constant, self._varying = operands.split(job, plan.tiling)
        tables, source_tree = jax.tree.flatten(job.source)
        self._tables = [operands.in_precision(table, job.dtype) for table in tables]
        first_tile = [leaf[0] for leaf in self._batch(np.zeros((1, 2), int))]
        self.signature = compilation.Signature(
            plan=plan,
            stops=len(job.stops),
            scratch=job.scratch,
            compensated=job.compensated,
            source_tree=source_tree,
            source=compilation.shapes_of(self._tables),
            structure=structure,
            constant=compilation.shapes_of(self._constant),
            varying=compilation.shapes_of(first_tile),
        )
        with jax.enable_x64():
            self.program = compilation.program(self.signature)
        self._prepared: dict[jax.Device, Prepared] = {}
        steps = max(job.steps, 1)
        self.tile_seconds = steps * plan.tiling.nanoseconds(job) * 1e-9 * plan.backend.relative_time
        self.tiles_per_call = int(np.clip(FIRST_CALL_SECONDS / self.tile_seconds, 1, self.program.plan.capacity))
        self._steps_per_call = math.ceil(steps * FIRST_CALL_SECONDS / self.tile_seconds)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each result for one run."""
        records = {name: (len(self.job.at), *leaf.shape[2:]) for name, leaf in self.program.records.values.items()}
        finals = {name: leaf.shape[2:] for name, leaf in self.program.finals.values.items()}
        ordered = {name: (records | finals)[name] for name in (*self.job.operands.records, *self.job.operands.finals)}
        return ordered | {"diverged_at": ()}

    def dtype(self, name: str) -> np.dtype:
        readings = self.program.records.values | self.program.finals.values
        return readings[name].dtype if name in readings else np.dtype(np.int64)

    @property
    def bytes_per_run(self) -> int:
        return sum(math.prod(shape) * self.dtype(name).itemsize for name, shape in self.shapes().items())

    def allocate(self, *runs: int) -> dict[str, np.ndarray]:
        return {name: np.zeros(runs + shape, self.dtype(name)) for name, shape in self.shapes().items()}

    def pieces(self, tiles: int) -> list[Piece]:
        """Boxes of at most ``tiles`` tiles that cover the job."""
        seeds, count = range(len(self.job.seeds)), len(self.setting_tiles)
        across = math.ceil(count / math.ceil(count / tiles))
        down = max(1, tiles // count) * self.tiling.seeds
        return [
            Piece(range(count)[first : first + across], seeds[at : at + down])
            for at in range(0, len(seeds), down)
            for first in range(0, count, across)
        ]

    def small_pieces(self, threads: int) -> list[Piece]:
        """Pieces of one call each where runs are short, and enough of them to keep the threads evenly busy."""
        return self.pieces(int(np.clip(self.tiling.count(self.job) // (4 * threads), 1, self.tiles_per_call)))

    def settings(self, piece: Piece) -> np.ndarray:
        """The piece's settings, in ascending order."""
        return np.sort(np.concatenate([self.setting_tiles[index] for index in piece.setting_tiles]))

    def piece_of(self, settings: np.ndarray, seeds: range) -> Piece:
        """The piece that holds these settings."""
        tiles = np.flatnonzero(np.isin(self._padded_settings[:, 0], settings))
        piece = Piece(range(tiles[0], tiles[-1] + 1), seeds) if tiles.size else Piece(range(1), seeds)
        if not np.array_equal(self.settings(piece), settings):
            raise ValueError(
                "this unfinished study was cut into pieces by another version of gtdjax; finish it with that"
            )
        return piece

    def executable(self, device: jax.Device) -> compilation.Executable:
        with _compiling, jax.enable_x64():
            return compilation.executable(self.signature, device)

    def prepare(self, device: jax.Device) -> Prepared:
        """Compile for a device, and put there what all tiles share."""
        with _compiling, jax.enable_x64():
            if device not in self._prepared:
                executable = self.executable(device)
                slow_paths.warn_once(self.job.operands.algorithm, executable)
                blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.program.arguments[3])
                shared = jax.device_put((tuple(self._tables), tuple(self._constant), blank), device)
                self._prepared[device] = Prepared(executable.compiled, *shared)
        return self._prepared[device]

    def run(self, piece: Piece, target: Target, cursor: Cursor, device: jax.Device) -> Generator[int]:
        """Fill ``target`` from ``cursor`` on. After each call, move the cursor and yield the number of updates."""
        compiled, tables, constant, blank = self.prepare(device)
        corners = [(seed, tile) for seed in piece.seeds[:: self.tiling.seeds] for tile in piece.setting_tiles]
        while cursor.tiles < len(corners):
            tiles = corners[cursor.tiles : cursor.tiles + self.tiles_per_call]
            call, reached = self._next_call(cursor, len(tiles))
            batch = self._batch(np.resize(tiles, (self.program.plan.capacity, 2)))
            started = time.perf_counter()
            with jax.enable_x64():
                runs, *readings = compiled(tables, constant, batch, blank if cursor.step < 0 else cursor.runs, call)
                records, finals = jax.tree.map(np.asarray, readings)
            step = int(call.stops.max())
            steps = step - max(cursor.step, 0)
            self._retime(steps * len(tiles), time.perf_counter() - started)
            count = 0
            for index, (seed, tile) in enumerate(tiles):
                seeds = range(seed, min(seed + self.tiling.seeds, piece.seeds.stop))
                self._store(target, self.setting_tiles[tile], seeds, cursor, reached, index, records, finals)
                count += len(seeds) * len(self.setting_tiles[tile])
            if reached.stop == len(self.job.stops):
                cursor.tiles, cursor.step, cursor.stops, cursor.runs = cursor.tiles + len(tiles), -1, 0, None
            else:
                cursor.step, cursor.stops, cursor.runs = step, reached.stop, runs
            yield count * steps

    def _batch(self, corners: np.ndarray) -> tuple[np.ndarray, ...]:
        # Lanes past the end of the job repeat other runs, and are dropped.
        seeds = np.minimum(corners[:, :1] + np.arange(self.tiling.seeds), len(self.job.seeds) - 1)
        return tuple(leaf.take(seeds, self._padded_settings[corners[:, 1]]) for leaf in self._varying)

    def _next_call(self, cursor: Cursor, tiles: int) -> tuple[Call, range]:
        plan, stops = self.program.plan, self.job.stops
        limit = max(cursor.step, 0) + math.ceil(self._steps_per_call / tiles)
        last = min(int(np.searchsorted(stops, limit, "right")), cursor.stops + plan.rounds * plan.slots)
        reached = stops[cursor.stops : last]
        # Spare slots pause at the limit or repeat the last stop.
        padded = np.full(plan.rounds * plan.slots, reached[-1] if reached.size else limit)
        padded[: len(reached)] = reached
        rounds = max(1, math.ceil(len(reached) / plan.slots))
        numbers = map(np.int64, (tiles, cursor.step, rounds))
        call = Call._make((*numbers, padded.reshape(plan.rounds, -1), np.array(self.job.window)))
        return call, range(cursor.stops, last)

    def _retime(self, steps: int, seconds: float) -> None:
        if seconds < CALL_SECONDS:
            self._steps_per_call = max(self._steps_per_call, int(steps * min(4, CALL_SECONDS / seconds)))
        elif seconds > 3 * CALL_SECONDS:
            self._steps_per_call = max(min(self._steps_per_call, steps) // 2, 256)

    def _store(
        self,
        target: Target,
        settings: np.ndarray,
        seeds: range,
        cursor: Cursor,
        reached: range,
        index: int,
        records: Readings,
        finals: Readings,
    ) -> None:
        source = (index, slice(len(settings)), slice(len(seeds)))
        runs = (target.rows[settings], slice(seeds.start - target.first_seed, seeds.stop - target.first_seed))
        kept = range(len(self.job.at))[reached.start : reached.stop]
        for name, values in records.values.items():
            target.arrays[name][(*runs, slice(kept.start, kept.stop))] = values[(*source, slice(len(kept)))]
        healthy = records.healthy[(*source, slice(len(reached)))]
        if reached.stop == len(self.job.stops):
            for name, values in finals.values.items():
                target.arrays[name][runs] = values[source]
        diverged_at = target.arrays["diverged_at"]
        if cursor.step < 0:
            diverged_at[runs] = -1
        if reached and (not healthy.all() or diverged_at[runs].max() >= 0):
            diverged_at[runs] = self._diverged_at(diverged_at[runs], np.asarray(healthy), reached)

    def _diverged_at(self, before: np.ndarray, healthy: np.ndarray, reached: range) -> np.ndarray:
        """The stop since which a run has not been healthy. One that comes back has not diverged."""
        since = np.where(healthy.any(-1), len(reached) - np.argmax(healthy[..., ::-1], -1), 0)
        steps = np.append(self.job.stops[reached.start : reached.stop], -1)[since]
        return np.where((since == 0) & (before >= 0), before, steps)

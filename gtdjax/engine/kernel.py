"""The loops: advance tiles of runs from one stop to the next, and read the probes at each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from gtdjax.engine.backends import Backend
from gtdjax.engine.lanes import conform
from gtdjax.engine.randomness import BLOCK
from gtdjax.engine.tile import Readings, Run, Tile, row, zeros
from gtdjax.engine.tiling import Tiling

T = TypeVar("T")

ADVANCE = "gtdjax_advance"
"""The name, in a kernel's trace, of the part that takes the steps."""

Outputs: TypeAlias = tuple[Run, Readings, Readings]
"""The runs, the records and the finals, each with a row for each tile."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is fixed when a kernel is compiled.

    One call takes up to ``capacity`` tiles through up to ``rounds`` × ``slots`` stops.
    """

    tiling: Tiling
    dtype: np.dtype
    backend: Backend
    slots: int = 1
    rounds: int = 1
    capacity: int = 1


class Call(NamedTuple):
    """The first ``tiles`` tiles go through the first ``rounds`` rows of ``stops``, from step ``start`` (−1 if new)."""

    tiles: Array
    start: Array
    rounds: Array
    stops: Array
    window: Array


class _Progress(NamedTuple):
    """A run at step ``n``, with the random numbers of the block ``drawn``."""

    run: Run
    n: Array
    draws: PyTree
    drawn: Array


def run_tiles(plan: Plan, tile_at: Callable[[Array], Tile], outputs: Outputs, call: Call) -> Outputs:
    """Advance the runs, and fill in the records and finals."""

    def one_tile(index: Array, outputs: Outputs) -> Outputs:
        runs, records, finals = outputs
        tile = tile_at(index)
        kept = row(runs, index)
        run = lax.cond(call.start < 0, lambda: conform(tile.start(), kept), lambda: kept)
        wanted = tile.recorded_leaves(run)
        advance = plan.backend.fuse(functools.partial(_advance, tile, plan.backend, wanted), ADVANCE)

        def read(snapshot: list[Array], healthy: Array, n: Array) -> Readings:
            leaves, structure = jax.tree.flatten(kept)
            taken = iter(snapshot)
            leaves = [next(taken) if want else leaf for leaf, want in zip(leaves, wanted, strict=True)]
            return tile.read_records(jax.tree.unflatten(structure, leaves), healthy, n)

        def one_round(number: Array, loop: tuple[Run, Array, Readings]) -> tuple[Run, Array, Readings]:
            run, n, records = loop
            stops = row(call.stops, number)
            run, (snapshots, healthy) = advance(run, n, stops)
            readings = plan.backend.fuse(jax.vmap(read, out_axes=2))(snapshots, healthy, stops)
            return run, stops[-1], _put(records, readings, index, 0, 0, number * plan.slots)

        run, n, records = lax.fori_loop(0, call.rounds, one_round, (run, jnp.maximum(call.start, 0), records))
        return _put(runs, run, index), records, _put(finals, tile.read_finals(run, n), index)

    return lax.fori_loop(0, call.tiles, one_tile, outputs)


def _advance(
    tile: Tile, backend: Backend, wanted: list[bool], run: Run, n: Array, stops: Array
) -> tuple[Run, tuple[list[Array], Array]]:
    """Go from step ``n`` through ``stops``. At each, keep the ``wanted`` leaves and whether the run is healthy."""

    def within_block(stop: Array, progress: _Progress) -> _Progress:
        block = lax.div(progress.n, jnp.int64(BLOCK))
        draws = tile.lanes.only_if(block != progress.drawn, lambda _: tile.draw(block), progress.draws)

        def step(n: Array, run: Run) -> Run:
            return tile.step(run, row(draws, n & (BLOCK - 1)), n)

        run, n = backend.steps(step, progress.run, progress.n, jnp.minimum(stop, (block + 1) * BLOCK))
        return _Progress(run, n, draws, block)

    def to_stop(progress: _Progress, stop: Array) -> tuple[_Progress, tuple[list[Array], Array]]:
        progress = lax.while_loop(lambda each: each.n < stop, functools.partial(within_block, stop), progress)
        snapshot = [leaf for leaf, want in zip(jax.tree.leaves(progress.run), wanted, strict=True) if want]
        return progress, (snapshot, tile.is_healthy(progress.run))

    progress, snapshots = lax.scan(to_stop, _Progress(run, n, zeros(tile.draw_shapes()), jnp.int64(-1)), stops)
    return progress.run, snapshots


def _put(buffers: T, values: T, *corner: Array | int) -> T:
    def put(buffer: Array, value: Array) -> Array:
        start = [jnp.int64(at) for at in (*corner, *[0] * (buffer.ndim - len(corner)))]
        return lax.dynamic_update_slice(buffer, value[None], start, allow_negative_indices=False)

    return jax.tree.map(put, buffers, values)

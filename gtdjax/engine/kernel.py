"""The loops: advance tiles of runs from one stop to the next, and read the probes at each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gtdjax.core import jaxprs
from gtdjax.engine import cpu
from gtdjax.engine.job import Operands
from gtdjax.engine.randomness import BLOCK
from gtdjax.engine.tile import Readings, Run, Tile, conform, row, zeros
from gtdjax.engine.tiling import Tiling
from gtdjax.engine.worlds import World
from gtdjax.rules import hints

UNROLL = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is fixed when a kernel is compiled.

    One call takes up to ``capacity`` tiles through up to ``rounds`` × ``slots`` stops. ``stride`` is None on
    a CPU. On an accelerator it is the number of steps that run without a word from the host.
    """

    tiling: Tiling
    dtype: Any
    stride: int | None = None
    slots: int = 1
    rounds: int = 1
    capacity: int = 1


class Call(NamedTuple):
    """The first ``tiles`` tiles go through the first ``rounds`` rows of ``stops``, from step ``start`` (−1 if new)."""

    tiles: Any
    start: Any
    rounds: Any
    stops: Any
    window: Any


def run_tiles(
    plan: Plan,
    world: World,
    operands_of: Callable[[Any], Operands],
    outputs: tuple[Run, Readings, Readings],
    call: Call,
) -> tuple[Run, Readings, Readings]:
    """Advance the runs and fill in the records and finals. Each has a row for each tile."""
    fused = cpu.one_kernel if plan.stride is None else lambda function: function

    def one_tile(index: Array, outputs: Any) -> Any:
        tile = Tile.of(plan.tiling, plan.dtype, world, operands_of(index), call.window)
        kept = row(outputs[0], index)
        run = lax.cond(call.start < 0, lambda: conform(tile.start(), kept), lambda: kept)
        wanted = jaxprs.inputs_read(lambda run: tile.read_records(run, jnp.ones((1, 1), bool), call.start), run)
        advance = fused(functools.partial(_advance, tile, plan.stride, wanted))

        def read(snapshot: list[Array], finite: Array, n: Array) -> Readings:
            leaves, structure = jax.tree.flatten(kept)
            taken = iter(snapshot)
            leaves = [next(taken) if want else leaf for leaf, want in zip(leaves, wanted, strict=True)]
            return tile.read_records(jax.tree.unflatten(structure, leaves), finite, n)

        def one_round(number: Array, loop: tuple[Run, Array, Readings]) -> tuple[Run, Array, Readings]:
            run, n, records = loop
            stops = row(call.stops, number)
            run, (snapshots, finite) = advance(run, n, stops)
            readings = fused(jax.vmap(read, out_axes=2))(snapshots, finite, stops)
            return run, stops[-1], _put(records, readings, index, 0, 0, number * plan.slots)

        run, n, records = lax.fori_loop(0, call.rounds, one_round, (run, jnp.maximum(call.start, 0), outputs[1]))
        return _put(outputs[0], run, index), records, _put(outputs[2], tile.read_finals(run, n), index)

    return lax.fori_loop(0, call.tiles, one_tile, outputs)


def _advance(tile: Tile, stride: int | None, wanted: list[bool], run: Run, n: Array, stops: Array) -> tuple[Run, Any]:
    """Go from step ``n`` through ``stops``. At each, keep the ``wanted`` leaves and whether the iterates are finite."""

    def steps(run: Run, draws: Any, n: Array, stop: Array) -> tuple[Run, Array]:
        def one_step(n: Array, run: Run) -> Run:
            return conform(tile.step(run, row(draws, n & (BLOCK - 1)), n), run)

        def masked_step(run: Run, n: Array) -> tuple[Run, None]:
            return jax.tree.map(lambda new, old: jnp.where(n < stop, new, old), one_step(n, run), run), None

        if stride is None:
            return lax.fori_loop(n, stop, one_step, run), stop
        # An accelerator must know a loop's length in advance, or it asks the host at every step.
        run, _ = lax.scan(masked_step, run, n + jnp.arange(stride), unroll=min(UNROLL, stride))
        return run, jnp.minimum(stop, n + stride)

    def within_block(stop: Array, loop: tuple[Run, Array, Any, Array]) -> tuple[Run, Array, Any, Array]:
        run, n, draws, drawn = loop
        block = lax.div(n, jnp.int64(BLOCK))
        draws = hints.only_if(block != drawn, lambda _: tile.draw(block), draws)
        return *steps(run, draws, n, jnp.minimum(stop, (block + 1) * BLOCK)), draws, block

    def to_stop(loop: Any, stop: Array) -> tuple[Any, Any]:
        loop = lax.while_loop(lambda loop: loop[1] < stop, functools.partial(within_block, stop), loop)
        snapshot = [leaf for leaf, want in zip(jax.tree.leaves(loop[0]), wanted, strict=True) if want]
        return loop, (snapshot, tile.is_finite(loop[0]))

    loop, snapshots = lax.scan(to_stop, (run, n, zeros(jax.eval_shape(tile.draw, 0)), jnp.int64(-1)), stops)
    return loop[0], snapshots


def _put(buffers: Any, values: Any, *corner: Any) -> Any:
    def put(buffer: Array, value: Array) -> Array:
        start = [jnp.int64(at) for at in (*corner, *[0] * (buffer.ndim - len(corner)))]
        return lax.dynamic_update_slice(buffer, value[None], start, allow_negative_indices=False)

    return jax.tree.map(put, buffers, values)

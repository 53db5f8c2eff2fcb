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

    def one_tile(index: Array, outputs: Any) -> Any:
        tile = Tile.of(plan.tiling, plan.dtype, world, operands_of(index), call.window)
        kept = row(outputs[0], index)
        run = lax.cond(call.start < 0, lambda: conform(tile.start(), kept), lambda: kept)
        wanted = jaxprs.inputs_read(lambda run: tile.read_records(run, jnp.ones((1, 1), bool), call.start), run)
        advance: Any = functools.partial(_advance, tile, plan.stride, wanted)
        advance = cpu.one_kernel(advance) if plan.stride is None else advance

        def read(snapshot: list[Array], finite: Array, n: Array) -> Readings:
            leaves, structure = jax.tree.flatten(kept)
            taken = iter(snapshot)
            run = structure.unflatten(next(taken) if want else leaf for leaf, want in zip(leaves, wanted, strict=True))
            return tile.read_records(run, finite, n)

        def one_round(number: Array, loop: tuple[Run, Array, Readings]) -> tuple[Run, Array, Readings]:
            run, n, records = loop
            stops = row(call.stops, number)
            run, snapshots = advance(run, n, stops)
            readings = jax.vmap(read, out_axes=2)(*snapshots, stops)
            return run, stops[-1], _put(records, readings, index, 0, 0, number * plan.slots)

        run, n, records = lax.fori_loop(0, call.rounds, one_round, (run, jnp.maximum(call.start, 0), outputs[1]))
        return _put(outputs[0], run, index), records, _put(outputs[2], tile.read_finals(run, n), index)

    return lax.fori_loop(0, call.tiles, one_tile, outputs)


def _advance(tile: Tile, stride: int | None, wanted: list[bool], run: Run, n: Array, stops: Array) -> tuple[Run, Any]:
    """Go from step ``n`` through ``stops``. At each, keep the ``wanted`` leaves and whether the iterates are finite."""
    store, restore, step = _layout(tile)

    def steps(run: Run, draws: Any, n: Array, stop: Array) -> tuple[Run, Array]:
        def one_step(n: Array, run: Run) -> Run:
            return step(run, row(draws, n & (BLOCK - 1)), n)

        def masked_step(run: Run, n: Array) -> tuple[Run, None]:
            return jax.tree.map(lambda new, old: jnp.where(n < stop, new, old), one_step(n, run), run), None

        if stride is None:
            return lax.fori_loop(n, stop, one_step, run), stop
        # An accelerator must know a loop's length in advance, or it asks the host at every step.
        return lax.scan(masked_step, run, n + jnp.arange(stride), unroll=min(UNROLL, stride))[0], jnp.minimum(
            stop, n + stride
        )

    def within_block(stop: Array, loop: tuple[Run, Array, Any, Array]) -> tuple[Run, Array, Any, Array]:
        run, n, draws, drawn = loop
        block = lax.div(n, jnp.int64(BLOCK))
        draws = hints.only_if(block != drawn, lambda _: tile.draw(block), draws)
        return *steps(run, draws, n, jnp.minimum(stop, (block + 1) * BLOCK)), draws, block

    def to_stop(loop: Any, stop: Array) -> tuple[Any, Any]:
        loop = lax.while_loop(lambda loop: loop[1] < stop, functools.partial(within_block, stop), loop)
        run = restore(loop[0])
        return loop, (
            [leaf for leaf, want in zip(jax.tree.leaves(run), wanted, strict=True) if want],
            tile.is_finite(run),
        )

    with hints.followed(cpu.barrier if stride is None else None):
        loop, snapshots = lax.scan(to_stop, (store(run), n, zeros(jax.eval_shape(tile.draw, 0)), jnp.int64(-1)), stops)
    return restore(loop[0]), snapshots


def _layout(tile: Tile) -> tuple[Callable[[Any], Any], Callable[[Any], Any], Callable[[Run, Any, Array], Run]]:
    """How the loop stores a run and gives it back, and its step on the stored form."""

    def step(run: Run, draw: Any, operands: Operands, n: Array) -> Run:
        return conform(dataclasses.replace(tile, operands=operands).step(run, draw, n), run)

    if tile.tiling.innermost != "features":
        return (lambda run: run), (lambda run: run), lambda run, draw, n: step(run, draw, tile.operands, n)

    def store(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, (-2, -1), (0, 1)), tree)

    def restore(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, (0, 1), (-2, -1)), tree)

    operands = store(tile.operands)
    return (
        store,
        restore,
        lambda run, draw, n: _mapped(_mapped(functools.partial(step, n=n)))(run, store(draw), operands),
    )


def _mapped(step: Callable[..., Run]) -> Callable[..., Run]:
    """``step`` over the first axis of its arguments. An axis of length 1 is shared, and stays so."""

    def over_lanes(*arguments: Any) -> Run:
        axes = jax.tree.map(lambda leaf: 0 if len(leaf) > 1 else None, arguments)
        squeezed = jax.tree.map(lambda leaf: leaf if len(leaf) > 1 else leaf[0], arguments)
        run = jax.vmap(step, axes, axes[0])(*squeezed) if jax.tree.leaves(axes) else step(*squeezed)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), run, arguments[0])

    return over_lanes


def _put(buffers: Any, values: Any, *corner: Any) -> Any:
    def put(buffer: Array, value: Array) -> Array:
        start = [jnp.int64(at) for at in (*corner, *[0] * (buffer.ndim - len(corner)))]
        return lax.dynamic_update_slice(buffer, value[None], start, allow_negative_indices=False)

    return jax.tree.map(put, buffers, values)

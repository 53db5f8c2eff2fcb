"""The traced program: advance tiles of runs from one stop to the next, and read the probes at each."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gtdjax.engine import cpu
from gtdjax.engine.job import Operands
from gtdjax.engine.probes import Probe
from gtdjax.engine.randomness import BLOCK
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


class Run(NamedTuple):
    """All that the runs of a tile carry from step to step."""

    position: Any
    state: Any
    totals: dict[str, Any]


class Call(NamedTuple):
    """The first ``tiles`` tiles go from step ``start`` through the first ``rounds`` rows of ``stops``."""

    tiles: Any
    start: Any
    rounds: Any
    stops: Any
    window: Any


class Readings(NamedTuple):
    """Values with axes (setting, seed, …), in which ``inf`` stands for all that is not finite."""

    values: dict[str, Array]
    finite: Array


class Tile:
    """The runs of one tile. Each operand comes with the axes (seed, setting, …), of length 1 where it is shared."""

    def __init__(self, plan: Plan, world: World, operands: Operands, window: Array) -> None:
        self.plan, self.world, self.window = plan, world, window
        self._lane_axes = (-1, -2) if plan.tiling.innermost == "seeds" else (-2, -1)
        self.operands = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, (0, 1), self._lane_axes), operands)
        self.probes = {**self.operands.records, **self.operands.finals}

    def start(self) -> Run:
        position, state = self.world.start(self.operands.algorithm, self.operands.seed, self.operands.instance)
        return Run(position, state, {name: probe.start(state) for name, probe in self.probes.items()})

    def draw(self, block: Any) -> Any:
        return self.world.draw(self.operands.algorithm, self.operands.seed, block)

    def step(self, run: Run, draws: Any, n: Array) -> Run:
        draw = jax.tree.map(lambda block: _row(block, n % BLOCK), draws)
        totals = self._fold(run, n)
        return Run(*self.world.step(self.operands.algorithm, run.position, run.state, draw), totals)

    def shapes(self) -> Run:
        """The shapes that a run settles into: what all lanes share stays narrow, and the rest widens."""
        shapes, wider = None, jax.eval_shape(self.start)
        while shapes != wider:
            shapes = wider
            stepped = jax.eval_shape(lambda run: self.step(run, self.draw(0), jnp.int64(0)), shapes)
            wider = jax.tree.map(_wider, shapes, stepped)
        return wider

    def advance(self, run: Run, n: Array, stops: Array) -> tuple[Run, tuple[Any, Any]]:
        """Go from step ``n`` through ``stops``, and keep the state and the records' totals at each."""

        def within_block(loop: tuple[Run, Array, Any, Array], stop: Array) -> tuple[Run, Array, Any, Array]:
            run, n, draws, drawn = loop
            block = n // BLOCK
            draws = hints.only_if(block != drawn, lambda _: self.draw(block), draws)
            run, n = self._steps(run, draws, n, jnp.minimum(stop, (block + 1) * BLOCK))
            return run, n, draws, block

        def to_stop(loop: Any, stop: Array) -> tuple[Any, tuple[Any, Any]]:
            loop = lax.while_loop(lambda loop: loop[1] < stop, lambda loop: within_block(loop, stop), loop)
            return loop, (loop[0].state, {name: loop[0].totals[name] for name in self.operands.records})

        with hints.followed(cpu.barrier if self.plan.stride is None else None):
            draws = zeros(jax.eval_shape(self.draw, 0))
            loop, kept = lax.scan(to_stop, (run, n, draws, jnp.int64(-1)), stops)
        return loop[0], kept

    def _steps(self, run: Run, draws: Any, n: Array, stop: Array) -> tuple[Run, Array]:
        def step(n: Array, run: Run) -> Run:
            return conform(self.step(run, draws, n), run)

        def masked_step(run: Run, n: Array) -> tuple[Run, None]:
            return jax.tree.map(lambda new, old: jnp.where(n < stop, new, old), step(n, run), run), None

        if self.plan.stride is None:
            return lax.fori_loop(n, stop, step, run), stop
        # An accelerator must know a loop's length in advance, or it asks the host at every step.
        run = lax.scan(masked_step, run, n + jnp.arange(self.plan.stride), unroll=min(UNROLL, self.plan.stride))[0]
        return run, jnp.minimum(stop, n + self.plan.stride)

    def _fold(self, run: Run, n: Array) -> dict[str, Any]:
        totals, (first, last) = dict(run.totals), self.window
        for span, inside in (("window", (first <= n) & (n < last)), ("onward", first <= n)):
            if chosen := {name: totals[name] for name, probe in self.probes.items() if probe.span == span}:

                def fold(totals: dict[str, Any], inside: Array = inside) -> dict[str, Any]:
                    count = jnp.maximum(n - first + 1, 1)
                    folded = {name: self.probes[name].fold(total, run.state, count) for name, total in totals.items()}
                    masked = jax.tree.map(lambda new, old: jnp.where(inside, new, old), folded, totals)
                    return folded if hints.active() else masked

                totals |= hints.only_if(inside, fold, chosen)
        return totals

    def read_records(self, state: Any, totals: dict[str, Any], n: Array) -> Readings:
        return self._read(self.operands.records, state, totals, jnp.maximum(n - self.window[0], 0))

    def read_finals(self, run: Run, n: Array) -> Readings:
        # A window may include the last iterate, which no step has folded.
        return self._read(self.operands.finals, run.state, self._fold(run, n), self.window[1] - self.window[0])

    def _read(self, probes: dict[str, Probe], state: Any, totals: dict[str, Any], count: Array) -> Readings:
        def by_run(value: Array) -> Array:
            value = jnp.moveaxis(value, self._lane_axes, (1, 0))
            return jnp.broadcast_to(value, (self.plan.tiling.settings, self.plan.tiling.seeds, *value.shape[2:]))

        values = {name: probe.read(state, totals[name], count).astype(self.plan.dtype) for name, probe in probes.items()}
        finite = jnp.ones((1, 1), bool)
        for value in (*values.values(), *self.operands.algorithm.iterates(state)):
            finite &= jnp.all(jnp.isfinite(value), tuple(range(value.ndim - 2)))
        cleaned = {name: by_run(jnp.where(jnp.isfinite(value), value, jnp.inf)) for name, value in values.items()}
        return Readings(cleaned, by_run(finite))


def run_tiles(
    plan: Plan, world: World, operands_of: Callable[[Any], Operands], runs: Run, call: Call
) -> tuple[Run, Readings, Readings]:
    """Advance ``runs``, which has one row for each tile. The records' axes are (tile, setting, seed, stop, …)."""

    def one_tile(index: Array, outputs: Any) -> Any:
        tile = Tile(plan, world, operands_of(index), call.window)
        kept = jax.tree.map(lambda leaf: _row(leaf, index), outputs[0])
        run = lax.cond(call.start < 0, lambda: conform(tile.start(), kept), lambda: kept)
        advance = cpu.one_kernel(tile.advance) if plan.stride is None else tile.advance

        def one_round(number: Array, loop: tuple[Run, Array, Readings]) -> tuple[Run, Array, Readings]:
            run, n, records = loop
            stops = _row(call.stops, number)
            run, snapshots = advance(run, n, stops)
            readings = jax.vmap(tile.read_records, out_axes=2)(*snapshots, stops)
            return run, stops[-1], _put(records, readings, index, 0, 0, number * plan.slots)

        run, n, records = lax.fori_loop(0, call.rounds, one_round, (run, jnp.maximum(call.start, 0), outputs[1]))
        return _put(outputs[0], run, index), records, _put(outputs[2], tile.read_finals(run, n), index)

    records, finals = reading_shapes(plan, world, operands_of(0), jax.tree.map(lambda leaf: leaf[0], runs))
    stops = plan.rounds * plan.slots
    records = zeros(records, lambda shape: (plan.capacity, *shape[:2], stops, *shape[2:]))
    return lax.fori_loop(0, call.tiles, one_tile, (runs, records, zeros(finals, lambda shape: (plan.capacity, *shape))))


def reading_shapes(plan: Plan, world: World, operands: Operands, run: Run) -> tuple[Readings, Readings]:
    def read(world: World, operands: Operands, run: Run) -> tuple[Readings, Readings]:
        tile, n = Tile(plan, world, operands, jnp.zeros(2, int)), jnp.int64(0)
        return tile.read_records(run.state, run.totals, n), tile.read_finals(run, n)

    return jax.eval_shape(read, world, operands, run)


def zeros(shapes: Any, reshape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(reshape(leaf.shape), leaf.dtype), shapes)


def conform(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda leaf, wide: jnp.broadcast_to(leaf, wide.shape).astype(wide.dtype), tree, like)


def _wider(old: Any, new: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.broadcast_shapes(old.shape, new.shape), old.dtype)


def _row(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _put(buffers: Any, values: Any, *corner: Any) -> Any:
    def put(buffer: Array, value: Array) -> Array:
        start = [jnp.int64(at) for at in (*corner, *[0] * (buffer.ndim - len(corner)))]
        return lax.dynamic_update_slice(buffer, value[None], start, allow_negative_indices=False)

    return jax.tree.map(put, buffers, values)

"""The runs of one tile: how they start, step, accumulate and are read."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gtdjax.engine.job import Operands
from gtdjax.engine.probes import Probe
from gtdjax.engine.tiling import Tiling
from gtdjax.engine.worlds import World
from gtdjax.rules import hints
from gtdjax.rules.lanes import total


class Run(NamedTuple):
    """All that the runs of a tile carry from step to step."""

    position: Any
    state: Any
    totals: dict[str, Any]


class Readings(NamedTuple):
    """Values with axes (setting, seed, …), in which ``inf`` stands for all that is not finite."""

    values: dict[str, Array]
    finite: Array


@dataclasses.dataclass(frozen=True)
class Tile:
    """Every operand, and every array of a run, ends in two lane axes, of length 1 where the lanes share it."""

    tiling: Tiling
    dtype: Any
    world: World
    operands: Operands
    window: Any

    @classmethod
    def of(cls, tiling: Tiling, dtype: Any, world: World, operands: Operands, window: Any) -> "Tile":
        """From operands with the axes (seed, setting, …)."""
        in_lanes = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, (0, 1), tiling.lane_axes), operands)
        return cls(tiling, dtype, world, in_lanes, window)

    @property
    def probes(self) -> dict[str, Probe]:
        return {**self.operands.records, **self.operands.finals}

    def start(self) -> Run:
        position, state = self.world.start(self.operands.algorithm, self.operands.seed, self.operands.instance)
        return Run(position, state, {name: probe.start(state) for name, probe in self.probes.items()})

    def draw(self, block: Any) -> Any:
        return self.world.draw(self.operands.algorithm, self.operands.seed, block)

    def step(self, run: Run, draw: Any, n: Array) -> Run:
        totals = self._fold(run, n)
        return Run(*self.world.step(self.operands.algorithm, run.position, run.state, draw), totals)

    def shapes(self) -> Run:
        """The shapes that a run settles into: what all lanes share stays narrow, and the rest widens."""
        shapes, wider = None, jax.eval_shape(self.start)
        draw = jax.eval_shape(lambda: row(self.draw(0), 0))
        while shapes != wider:
            shapes = wider
            wider = jax.tree.map(_wider, shapes, jax.eval_shape(self.step, shapes, draw, jnp.int64(0)))
        return wider

    def _fold(self, run: Run, n: Array) -> dict[str, Any]:
        totals, (first, last) = dict(run.totals), self.window
        for span in ("window", "onward"):
            if chosen := {name: totals[name] for name, probe in self.probes.items() if probe.span == span}:
                inside = (first <= n) & ((n < last) | (span == "onward"))

                def fold(totals: dict[str, Any], inside: Array = inside) -> dict[str, Any]:
                    count = jnp.maximum(n - first + 1, 1)
                    folded = {name: self.probes[name].fold(total, run.state, count) for name, total in totals.items()}
                    if hints.active():
                        return folded
                    return jax.tree.map(lambda new, old: jnp.where(inside, new, old), folded, totals)

                totals |= hints.only_if(inside, fold, chosen)
        return totals

    def is_finite(self, run: Run) -> Array:
        return _all_finite(self.operands.algorithm.iterates(run.state))

    def read_records(self, run: Run, finite: Array, n: Array) -> Readings:
        return self._read(self.operands.records, run, finite, jnp.maximum(n - self.window[0], 0))

    def read_finals(self, run: Run, n: Array) -> Readings:
        # A window may include the last iterate, which no step has folded.
        folded = run._replace(totals=self._fold(run, n))
        return self._read(self.operands.finals, folded, self.is_finite(run), self.window[1] - self.window[0])

    def _read(self, probes: dict[str, Probe], run: Run, finite: Array, count: Array) -> Readings:
        def by_run(value: Array) -> Array:
            value = jnp.moveaxis(value, self.tiling.lane_axes, (1, 0))
            return jnp.broadcast_to(value, (self.tiling.settings, self.tiling.seeds, *value.shape[2:]))

        values = {name: probe.read(run.state, run.totals[name], count) for name, probe in probes.items()}
        floats = {name: value.astype(self.dtype) for name, value in values.items() if value.dtype.kind != "i"}
        values |= {name: jnp.where(jnp.isfinite(value), value, jnp.inf) for name, value in floats.items()}
        return Readings(jax.tree.map(by_run, values), by_run(finite & _all_finite(floats.values())))


def _all_finite(arrays: Any) -> Array:
    finite = jnp.ones((1, 1), bool)
    for array in arrays:
        # A sum of zeros and NaNs is vectorised, whereas a long test of all entries is not.
        finite &= total((array - array).reshape(-1, *array.shape[-2:])) == 0
    return finite


def _wider(old: Any, new: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.broadcast_shapes(old.shape, new.shape), old.dtype)


def zeros(shapes: Any, reshape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(reshape(leaf.shape), leaf.dtype), shapes)


def conform(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda leaf, wide: jnp.broadcast_to(leaf, wide.shape).astype(wide.dtype), tree, like)


def row(tree: Any, index: Any) -> Any:
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False), tree
    )

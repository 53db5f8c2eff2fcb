"""Sizing and compiling kernels. Only shapes and structure count, so new values never compile anew."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from gtdjax.engine import cpu, kernel
from gtdjax.engine.kernel import Call, Plan
from gtdjax.engine.operands import Structure
from gtdjax.engine.tile import Readings, Run, Tile, zeros

SNAPSHOT_BYTES = 2**18
"""The states kept for one round of reading stay in a second-level cache."""

OUTPUT_BYTES = 2**21
MAX_TILES_PER_CALL = 16
ACCELERATOR_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that decides the compiled code. The operands' shapes are those of one tile."""

    plan: Plan
    stops: int
    scratch: int
    world_tree: Any
    world: tuple[jax.ShapeDtypeStruct, ...]
    structure: Structure
    constant: tuple[jax.ShapeDtypeStruct, ...]
    varying: tuple[jax.ShapeDtypeStruct, ...]


class Program(NamedTuple):
    """A kernel, its plan with the sizes filled in, and the shapes of one tile's run and readings."""

    function: Any
    arguments: Any
    plan: Plan
    run: Run
    records: Readings
    finals: Readings


def shapes_of(arrays: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.lru_cache(maxsize=256)
def program(signature: Signature) -> Program:
    """Trace the shapes of a tile, and from them decide how much one call does."""

    def shapes(world: Any, constant: Any, varying: Any) -> tuple[Run, Readings, Readings]:
        operands = signature.structure.merger(constant, [leaf[None] for leaf in varying])(0)
        plan, n = signature.plan, jax.numpy.int64(0)
        tile = Tile.of(plan.tiling, plan.dtype, signature.world_tree.unflatten(world), operands, np.zeros(2, int))
        run = zeros(tile.shapes())
        return run, tile.read_records(run, tile.is_finite(run), n), tile.read_finals(run, n)

    run, records, finals = jax.eval_shape(shapes, signature.world, signature.constant, signature.varying)
    state_bytes = size_in_bytes(run) + 8 * signature.scratch * signature.plan.tiling.runs
    plan = _sized(signature, state_bytes, size_in_bytes(records), size_in_bytes((finals, signature.varying)))

    def gtdjax_kernel(world: Any, constant: Any, batch: Any, runs: Run, call: Call) -> Any:
        operands_of = signature.structure.merger(constant, batch)
        stops = plan.rounds * plan.slots
        blank = zeros(records, lambda shape: (plan.capacity, *shape[:2], stops, *shape[2:])), zeros(stacked(finals))
        return kernel.run_tiles(plan, signature.world_tree.unflatten(world), operands_of, (runs, *blank), call)

    def stacked(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((plan.capacity, *leaf.shape), leaf.dtype), tree)

    call = Call(*(jax.ShapeDtypeStruct(shape, np.int64) for shape in [(), (), (), (plan.rounds, plan.slots), (2,)]))
    arguments = (signature.world, signature.constant, stacked(signature.varying), stacked(run), call)
    return Program(gtdjax_kernel, arguments, plan, run, records, finals)


def _sized(signature: Signature, run_bytes: int, record_bytes: int, other_bytes: int) -> Plan:
    on_cpu = signature.plan.stride is None
    snapshots, outputs = (SNAPSHOT_BYTES, OUTPUT_BYTES) if on_cpu else (ACCELERATOR_BYTES, ACCELERATOR_BYTES)
    most = max(1, snapshots // run_bytes)
    slots = math.ceil(signature.stops / math.ceil(signature.stops / most))
    rounds = min(math.ceil(signature.stops / slots), max(1, outputs // (slots * record_bytes)))
    tiles = outputs // (rounds * slots * record_bytes + run_bytes + other_bytes) if on_cpu else 1
    capacity = int(np.clip(tiles, 1, MAX_TILES_PER_CALL))
    return dataclasses.replace(signature.plan, slots=slots, rounds=rounds, capacity=capacity)


@functools.lru_cache(maxsize=256)
def executable(signature: Signature, device: Any) -> Any:
    traced = program(signature)
    sharding = jax.sharding.make_single_device_sharding(device)
    options = cpu.compiler_options() if device.platform == "cpu" else None
    jitted = jax.jit(traced.function, in_shardings=sharding, out_shardings=sharding, compiler_options=options)
    with jax.default_matmul_precision("highest"):
        return jitted.lower(*traced.arguments).compile()

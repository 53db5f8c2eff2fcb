"""The cores and devices at hand, and the tiling that suits them."""

import jax
import numpy as np

from gtdjax.core.resources import cores
from gtdjax.engine import tiling
from gtdjax.engine.backends import Accelerator, FusedCpu
from gtdjax.engine.job import Job
from gtdjax.engine.kernel import Plan
from gtdjax.engine.randomness import BLOCK

MAX_ACCELERATOR_RUNS = 2**22


def workers(device: jax.Device | None = None) -> list[jax.Device]:
    """A device for each thread: one thread for each accelerator, or for each core.

    ``device``, or else ``jax.default_device``, confines them to one.
    """
    chosen = device or jax.default_device.value
    devices = jax.local_devices(backend=chosen) if chosen is None or isinstance(chosen, str) else [chosen]
    threads = max(cores(), len(devices)) if devices[0].platform == "cpu" else len(devices)
    return [devices[index % len(devices)] for index in range(threads)]


def describe(device: jax.Device) -> tuple[str, int]:
    """The platform and the bytes of memory."""
    try:
        statistics = device.memory_stats() or {}
    except jax.errors.JaxRuntimeError:
        # A device that only compiles has no allocator to ask.
        statistics = {}
    return device.platform, statistics.get("bytes_limit", 2**32)


def plan(job: Job, devices: list[jax.Device], tile: tiling.Tiling | None = None) -> Plan:
    platform, memory = describe(devices[0])
    tile = tile or tiling_for(job, len(devices), platform, memory)
    if platform == "cpu":
        return Plan(tile, job.dtype, FusedCpu())
    # Several strides fit between two records, so that few steps are wasted on padding.
    gap = np.median(np.diff(job.stops, prepend=0))
    stride = int(np.clip(2 ** np.floor(np.log2(max(gap / 4, 1))), 1, BLOCK))
    return Plan(tile, job.dtype, Accelerator(stride))


def tiling_for(job: Job, threads: int, platform: str, memory: int) -> tiling.Tiling:
    """On an accelerator, tiles are as wide as a quarter of its memory allows."""
    if platform == "cpu":
        return tiling.for_cpu(job, threads)
    squares = sum(len(probe.dims) == 2 for probe in job.operands.finals.values())
    numbers = 4 * (job.state_size + job.width * (5 + squares * job.width)) + job.scratch + 4 * BLOCK / len(job.settings)
    return tiling.for_accelerator(job, threads, int(np.clip(memory / 4 / (8 * numbers), 1, MAX_ACCELERATOR_RUNS)))

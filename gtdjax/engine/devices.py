"""The cores and devices at hand, and the tiling that suits them."""

import os
from typing import Any

import jax
import numpy as np

from gtdjax.engine import tiling
from gtdjax.engine.job import Job
from gtdjax.engine.kernel import Plan
from gtdjax.engine.randomness import BLOCK

MAX_ACCELERATOR_RUNS = 2**22


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> list[Any]:
    """A device for each thread: one thread for each accelerator, or for each core. ``jax.default_device`` is obeyed."""
    chosen = jax.default_device.value
    devices = jax.local_devices(backend=chosen) if chosen is None or isinstance(chosen, str) else [chosen]
    threads = max(cores(), len(devices)) if devices[0].platform == "cpu" else len(devices)
    return [devices[index % len(devices)] for index in range(threads)]


def describe(device: Any) -> tuple[str, int]:
    """The platform and the bytes of memory."""
    return device.platform, (device.memory_stats() or {}).get("bytes_limit", 2**32)


def plan(job: Job, devices: list[Any], tile: tiling.Tiling | None = None) -> Plan:
    platform, memory = describe(devices[0])
    tile = tile or tiling_for(job, len(devices), platform, memory)
    if platform == "cpu":
        return Plan(tile, job.dtype)
    # Several strides fit between two records, so that few steps are wasted on padding.
    gap = np.median(np.diff(job.stops, prepend=0))
    return Plan(tile, job.dtype, int(np.clip(2 ** np.floor(np.log2(max(gap / 4, 1))), 1, BLOCK)))


def tiling_for(job: Job, threads: int, platform: str, memory: int) -> tiling.Tiling:
    """On an accelerator, tiles are as wide as a quarter of its memory allows."""
    if platform == "cpu":
        return tiling.for_cpu(job, threads)
    squares = job.operands.algorithm.matrices + sum(len(probe.dims) == 2 for probe in job.operands.finals.values())
    numbers = job.width * (32 + 4 * squares * job.width) + job.scratch + 4 * BLOCK / job.sweep.size
    return tiling.for_accelerator(job, threads, int(np.clip(memory / 4 / (8 * numbers), 1, MAX_ACCELERATOR_RUNS)))

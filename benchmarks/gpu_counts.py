"""What a step would cost on a GPU, read from code that is compiled for one. No GPU is needed, only jax[cuda13]."""

import contextlib
import math
import os
import re
import sys
import tempfile
import time
from typing import NamedTuple

import jax
from jax.experimental import topologies
from plain_jax import plain_sweep

import gtdjax as gj

GPUS = {
    "H100": {"major": 9, "core_count": 132, "shared_memory_per_block_optin": 232_448, "memory_bandwidth": 3352 * 10**9},
    "A100": {"major": 8, "core_count": 108, "shared_memory_per_block_optin": 166_912, "memory_bandwidth": 2039 * 10**9},
}
LAUNCHED = ("fusion", "custom-call", "copy")


class Counts(NamedTuple):
    """``launches`` are for a step, and ``bytes`` for an update. ``spilled`` is in bytes for a thread."""

    path: str
    launches: float
    bytes: float
    seconds: float
    registers: int | None = None
    spilled: int | None = None


def absent(name):
    """A device that compiles, but cannot run."""
    facts = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_core": GPUS[name]["shared_memory_per_block_optin"] + 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "l2_cache_size": 40 * 2**20,
        "device_memory_size": 80 * 2**30,
    } | GPUS[name]
    capability = f"cuda_compute_capability {{ major: {facts.pop('major')} }}"
    fields = " ".join(f"{key}: {value}" for key, value in facts.items())
    config = f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{ {fields} {capability} }}'
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


def size_of(shapes):
    found = re.findall(r"\b(?:[fsu](\d+)|pred)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in found)


def computations(compiled):
    """For each but the entry: its text, the kernels that it launches, and the bytes of their operands and results."""
    for body in re.findall(r"^%\S+ [^\n]*\{\n(.*?)^\}", compiled.as_text(), re.DOTALL | re.MULTILINE):
        instructions = re.findall(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:,|$)", body, re.MULTILINE)
        sizes = {name: size_of(shapes) for name, shapes, _, _ in instructions}
        kernels = [[name, *re.findall(r"%([\w.-]+)", read)] for name, _, kind, read in instructions if kind in LAUNCHED]
        yield body, len(kernels), sum(sizes[name] for names in kernels for name in names)


def pass_of(compiled, marker=""):
    """The launches and bytes of the innermost loop: of those whose text has ``marker``, the one that moves most."""
    moved, launches = max((moved, launches) for body, launches, moved in computations(compiled) if marker in body)
    return launches, moved


@contextlib.contextmanager
def assembler_log():
    """The compiler prints what ptxas says, below Python's own streams."""
    with tempfile.TemporaryFile("w+") as log:
        sys.stdout.flush()
        streams = {number: os.dup(number) for number in (1, 2)}
        os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
        try:
            for number in streams:
                os.dup2(log.fileno(), number)
            yield log
        finally:
            del os.environ["MOSAIC_GPU_DUMP_PTXAS"]
            for number, stream in streams.items():
                os.dup2(stream, number)
                os.close(stream)


def of_gtdjax(device, problem, algorithm, **options):
    with assembler_log() as log:
        started = time.perf_counter()
        explained = gj.explain(problem, algorithm, device=device, **options)
        seconds = time.perf_counter() - started
        log.seek(0)
        said = log.read()
    is_fused = explained.path == "fused GPU"
    launches, moved = pass_of(explained.compiled, "mosaic_gpu" if is_fused else "gtdjax_steps")
    steps = explained.steps_per_pass
    registers, spilled = (re.search(rf"(\d+) {what}", said) for what in ("registers", "bytes spill stores"))
    thread = (int(registers[1]), int(spilled[1])) if registers and spilled else ()
    return Counts(explained.path, launches / steps, moved / steps / explained.runs, seconds, *thread)


def of_plain_jax(device, work):
    """With few steps, since its random numbers are all drawn at first, and all would be counted at each."""
    tables = work.chains().tables()

    def sweep(alphas, betas):
        return plain_sweep(jax.tree.map(jax.numpy.asarray, tables), alphas, betas, work.seeds, steps=4)

    sharding = jax.sharding.make_single_device_sharding(device)
    started = time.perf_counter()
    with jax.enable_x64():
        compiled = (
            jax.jit(sweep, in_shardings=sharding, out_shardings=sharding).lower(work.alphas, 10 * work.alphas).compile()
        )
    launches, moved = pass_of(compiled)
    return Counts("plain vmap and scan", launches, moved / (work.seeds * work.pairs), time.perf_counter() - started)

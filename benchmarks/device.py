"""Both GPU back ends beside plain vmap and scan, and beside a hand-written kernel where numba-cuda is installed.

python benchmarks/device.py [--out DIR] [--largest SEEDS] [--counts]

Without a GPU, or with --counts, it reports what the compiled code would cost on an H100 and an A100.
"""

import argparse
import contextlib
import importlib.util
import json
from functools import partial
from pathlib import Path
from unittest import mock

import gpu_counts
import jax
import matplotlib.pyplot as plt
from plain_jax import plain_jax
from workloads import Workload, machine, timed

import gtdjax as gj
from gtdjax.engine import devices

GRID = Workload(states=7, features=8, seeds=4096, pairs=64, steps=10_000)
SEEDS = GRID._replace(seeds=262_144, pairs=1)
COUNTED = {
    "grid, d = 8": GRID,
    "seeds alone, d = 8": SEEDS,
    "grid, d = 16": GRID._replace(features=16),
    "seeds alone, d = 16": SEEDS._replace(features=16),
    "grid, d = 32": GRID._replace(features=32),
    "grid, d = 128": GRID._replace(features=128, seeds=1024),
}
CHAINS = GRID.chains()
PROBLEM = CHAINS.problem()


def counts():
    if importlib.util.find_spec("jax_plugins") is None:
        raise SystemExit('Compiling for a GPU needs the extra "cuda", but no GPU.')
    print("| workload | GPU | form | launches a step | bytes an update | registers | bytes spilled | compiling |")
    print("|---|---|---|---|---|---|---|---|")
    rows = []
    for name, work in COUNTED.items():
        problem = work.chains().problem()
        for gpu in gpu_counts.GPUS:
            device = gpu_counts.absent(gpu)
            found = [gpu_counts.of_gtdjax(device, problem, work.algorithm(), steps=work.steps, seeds=work.seeds)]
            found += [gpu_counts.of_plain_jax(device, work)] if gpu == "A100" else []
            for each in found:
                thread = " | ".join("" if count is None else str(count) for count in (each.registers, each.spilled))
                costs = f"{each.launches:.3g} | {each.bytes:,.1f} | {thread} | {each.seconds:.1f} s"
                print(f"| {name} | {gpu} | {each.path} | {costs} |", flush=True)
                rows.append({"workload": name, "gpu": gpu} | each._asdict())
    return {"rows": rows}


def simulate(work, device, only_xla=False, **options):
    without_fused = mock.patch.object(devices, "LEAST_CAPABILITY", 10**6) if only_xla else contextlib.nullcontext()
    with without_fused, jax.default_device(device):
        return gj.simulate(PROBLEM, work.algorithm(), steps=work.steps, seeds=work.seeds, **options)


def contenders(work, gpu):
    """By name, a function that runs the workload. The baselines record nothing but the last θ."""
    path = gj.explain(PROBLEM, work.algorithm(), steps=work.steps, seeds=work.seeds, device=gpu).path
    found = {
        path: partial(simulate, work, gpu),
        f"{path}, record=()": partial(simulate, work, gpu, record=()),
        "XLA accelerator": partial(simulate, work, gpu, only_xla=True),
        "plain vmap and scan": plain_jax(CHAINS, *work.baseline_arguments()),
    }
    if work.seeds <= 1024:
        found["CPU"] = partial(simulate, work, jax.local_devices(backend="cpu")[0])
    if importlib.util.find_spec("numba_cuda") is not None and gpu.platform == "gpu":
        from cuda_kernel import hand_written

        found["numba-cuda"] = hand_written(CHAINS, *work.baseline_arguments())
    return found


def rates(gpu, largest, out):
    small = GRID._replace(seeds=8, steps=2000)
    on_cpu = simulate(small, jax.local_devices(backend="cpu")[0]).final_theta
    gap = max(float(abs(simulate(small, gpu, only_xla).final_theta - on_cpu).max()) for only_xla in (False, True))
    if not gap < 1e-10:
        raise SystemExit(f"{gpu.device_kind} differs from the CPU by {gap:g}")
    rows = []
    for seeds in (4**power for power in range(16) if 4**power <= largest):
        work = GRID._replace(seeds=seeds)
        found = {name: work.updates / timed(run, 2).best for name, run in contenders(work, gpu).items()}
        print(f"{seeds * work.pairs:,} runs:", ", ".join(f"{name} {rate / 1e9:.3g}" for name, rate in found.items()))
        rows.append({"runs": seeds * work.pairs, "updates a second": found})
    draw(rows, gpu.device_kind, out / "device.png")
    return {"device": gpu.device_kind, "difference from the CPU": gap, "rows": rows}


def draw(rows, title, path):
    figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
    for name in rows[0]["updates a second"]:
        points = [(row["runs"], row["updates a second"][name]) for row in rows if name in row["updates a second"]]
        ax.loglog(*zip(*points, strict=True), "o-", label=name)
    ax.set(xlabel="runs in the batch", ylabel="updates per second", title=title)
    ax.legend()
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/device"))
    parser.add_argument("--largest", type=int, default=16_384, help="the most seeds")
    parser.add_argument("--counts", action="store_true", help="count, even if there is a GPU")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    device = jax.local_devices()[0]
    has_gpu = device.platform == "gpu" and not options.counts
    print(machine(), *["Billion updates a second, in float64"] * has_gpu, sep="\n\n", end="\n\n")
    report = rates(device, options.largest, options.out) if has_gpu else counts()
    (options.out / "device.json").write_text(json.dumps({"machine": machine()} | report, indent=2))


if __name__ == "__main__":
    main()

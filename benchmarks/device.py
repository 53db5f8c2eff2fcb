"""Speed by batch size on the default device, GPU or CPU, beside plain vmap and scan. It needs only the core packages.

python benchmarks/device.py [--out DIR] [--largest SEEDS] [--peak-flops F] [--peak-bytes B]
"""

import argparse
import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from plain_jax import plain_jax
from workloads import WORKLOADS, machine, timed

import gtdjax as gj

WORK = WORKLOADS["grid"]._replace(steps=2000)
CHAINS = WORK.chains()
PROBLEM = CHAINS.problem()
DEVICE, CPU = jax.local_devices()[0], jax.local_devices(backend="cpu")[0]
# For each feature: three inner products, two updates of two terms each, and two squared norms.
FLOPS_PER_UPDATE = 2 * (3 + 4 + 2) * WORK.features
# θ and x are each read and written once.
NUMBERS_PER_UPDATE = 4 * WORK.features


def simulate(seeds, dtype="float64", device=DEVICE, **options):
    with jax.default_device(device):
        return gj.simulate(PROBLEM, WORK.algorithm(), steps=WORK.steps, seeds=seeds, dtype=dtype, **options)


def difference_from_cpu():
    gap = float(abs(simulate(8).final_theta - simulate(8, device=CPU, tile=(1, 1)).final_theta).max())
    if not gap < 1e-10:
        raise SystemExit(f"{DEVICE.device_kind} differs from the CPU by {gap:g}")
    return gap


def measured_peaks(dtype):
    """Operations per second in a large matrix product, and bytes per second in scaling a large array."""
    side, length = (1500, 2**25) if DEVICE == CPU else (8192, 2**28)
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        matrix, vector = jnp.ones((side, side), dtype), [jnp.ones(length, dtype)]
        in_place = jax.jit(lambda array: -array, donate_argnums=0)
        product = timed(lambda: (matrix @ matrix).block_until_ready(), 3)
        stream = timed(lambda: vector.append(in_place(vector.pop()).block_until_ready()), 3)
    return 2 * side**3 / product.best, 2 * vector[0].nbytes / stream.best


def measure(seeds, dtype, peak_flops, peak_bytes):
    work = WORK._replace(seeds=seeds)
    rate = work.updates / timed(partial(simulate, seeds, dtype), 2).best
    on_cpu = rate if DEVICE == CPU else work.updates / timed(partial(simulate, seeds, dtype, CPU), 1).best
    return {
        "dtype": dtype,
        "runs": seeds * work.pairs,
        "gtdjax": rate,
        "gtdjax on the CPU": on_cpu,
        "plain vmap and scan": work.updates / timed(plain_jax(CHAINS, *work.baseline_arguments(), dtype), 1).best,
        "share of arithmetic peak": rate * FLOPS_PER_UPDATE / peak_flops,
        "share of memory bandwidth": rate * NUMBERS_PER_UPDATE * np.dtype(dtype).itemsize / peak_bytes,
    }


def draw(rows, path):
    figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
    names = ["gtdjax", "plain vmap and scan", *([] if DEVICE == CPU else ["gtdjax on the CPU"])]
    for dtype, style in ("float64", "o-"), ("float32", "s--"):
        own = [row for row in rows if row["dtype"] == dtype]
        for name, color in zip(names, ["#0072B2", "#D55E00", "black"], strict=False):
            ax.loglog(
                *zip(*((row["runs"], row[name]) for row in own), strict=True), style, c=color, label=f"{name}, {dtype}"
            )
    ax.set(xlabel="runs in the batch", ylabel="updates per second", title=DEVICE.device_kind)
    ax.legend()
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/device"))
    parser.add_argument("--largest", type=int, default=256 if DEVICE == CPU else 16_384, help="the most seeds")
    parser.add_argument("--peak-flops", type=float, help="in float64, from the data sheet; measured by default")
    parser.add_argument("--peak-bytes", type=float, help="per second, from the data sheet; measured by default")
    options = parser.parse_args()
    report = {"machine": machine(), "device": DEVICE.device_kind, "difference from the CPU": difference_from_cpu()}
    rows, overtakes = [], {}
    for dtype, width in ("float64", 1), ("float32", 2):
        flops, bandwidth = measured_peaks(dtype)
        peaks = (width * options.peak_flops if options.peak_flops else flops, options.peak_bytes or bandwidth)
        for seeds in (4**power for power in range(16) if 4**power <= options.largest):
            rows.append(row := measure(seeds, dtype, *peaks))
            print(
                ", ".join(
                    f"{key}: {value:.3g}" if isinstance(value, float) else f"{value}" for key, value in row.items()
                )
            )
            if row["gtdjax"] > row["gtdjax on the CPU"]:
                overtakes.setdefault(dtype, row["runs"])
    report["runs at which it overtakes the CPU"] = overtakes
    print(report)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "device.json").write_text(json.dumps(report | {"rows": rows}, indent=2))
    draw(rows, options.out / "device.png")


if __name__ == "__main__":
    main()

"""The ratio to the Numba loop as the features, states, pairs and seeds vary, odd sizes included.

python benchmarks/shapes.py [figure.png]
"""

import sys
from functools import partial

import matplotlib.pyplot as plt
import numba_loops
from workloads import Workload, machine, timed

import gtdjax as gj

FEATURES = (1, 3, 8, 13, 17, 32, 61, 128, 257, 512)
SWEEPS = {
    "features (64 pairs)": [(d, Workload(50, d, 2, 64, 10_000)) for d in FEATURES],
    "features (1 pair, many seeds)": [(d, Workload(50, d, 128, 1, 10_000)) for d in FEATURES],
    "states (d = 8, 64 pairs)": [(n, Workload(n, 8, 2, 64, 10_000)) for n in (2, 7, 50, 200, 1001, 10_000)],
    "pairs (d = 8)": [(n, Workload(7, 8, max(2, 128 // n), n, 10_000)) for n in (1, 2, 3, 7, 17, 33, 65, 150, 1000)],
}


def ratio(work):
    # Enough seeds for a call to outlast its fixed costs.
    work = work._replace(seeds=work.seeds * max(1, 320 // (work.features + 8)))
    chains = work.chains()
    numba = timed(partial(numba_loops.gtdb, *chains.tables(), *work.baseline_arguments(), chains.successors), 1)
    ours = timed(partial(gj.simulate, chains.problem(), work.algorithm(), steps=work.steps, seeds=work.seeds), 2)
    return numba.best / ours.best


def main(path="shapes.png"):
    print(machine())
    figure, axes = plt.subplots(1, len(SWEEPS), figsize=(12, 3), sharey=True, layout="constrained")
    for ax, (label, points) in zip(axes, SWEEPS.items(), strict=True):
        ratios = {size: ratio(work) for size, work in points}
        print(f"{label}: " + ", ".join(f"{size}: {value:.1f}×" for size, value in ratios.items()), flush=True)
        ax.loglog(list(ratios), list(ratios.values()), "o-")
        ax.axhline(1, color="black", linewidth=0.8)
        ax.axhline(2, color="grey", linewidth=0.8, linestyle="--")
        ax.set_xlabel(label)
    axes[0].set_ylabel("speed of gtdjax / Numba")
    axes[0].yaxis.set_major_formatter("{x:g}×")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Whole simulate calls, in float64 with default recording, beside the Numba loop and plain vmap and scan.

python benchmarks/throughput.py [workload ...]
"""

import sys
from functools import partial

import numba_loops
from plain_jax import plain_jax
from workloads import WORKLOADS, machine, timed

import gtdjax as gj


def main(names):
    print(f"{machine()}\nMillion updates per second; compilation is timed apart.\n")
    print("| workload | d | seeds × pairs | Numba | plain JAX | gtdjax | gtdjax / Numba | gtdjax compiles in |")
    print("|---|---|---|---|---|---|---|---|")
    for name in names:
        work = WORKLOADS[name]
        chains, arguments = work.chains(), work.baseline_arguments()
        numba = timed(partial(numba_loops.gtdb, *chains.tables(), *arguments), 3)
        plain = timed(plain_jax(chains, *arguments), 1)
        ours = timed(partial(gj.simulate, chains.problem(), work.algorithm(), steps=work.steps, seeds=work.seeds))
        rates = " | ".join(f"{work.updates / timing.best / 1e6:.0f}" for timing in (numba, plain, ours))
        shape = f"{work.features} | {work.seeds} × {work.pairs}"
        print(f"| {name} | {shape} | {rates} | {numba.best / ours.best:.1f}× | {ours.compilation:.1f} s |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or WORKLOADS)

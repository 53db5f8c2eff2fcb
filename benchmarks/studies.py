"""What storing and growing a study cost, how it scales over Dask workers, and how long 10⁷ runs take to schedule.

python benchmarks/studies.py [storing] [growing] [scaling]
"""

import os
import shutil
import sys
import tempfile
import time
from functools import partial

import numpy as np
from dask.distributed import Client, LocalCluster
from workloads import WORKLOADS, machine

import gtdjax as gj

SEEDS = 3200


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def pin(core):
    """Confine every thread of a worker to one core."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


def on_workers(simulate, count):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=count, **options) as cluster, Client(cluster) as client:
        for worker, core in zip(client.nthreads(), sorted(os.sched_getaffinity(0)), strict=False):
            client.run(pin, core, workers=[worker])
        simulate(seeds=200, client=client)
        return seconds(partial(simulate, seeds=1600, client=client))


def growing(problem, first, changes):
    """A study of about a minute is given a quarter more of each of ``changes`` in turn."""

    def study(out, alphas, algorithms, steps):
        alpha = gj.axis("alpha", 2 ** (-7 - np.arange(alphas) / 16))
        eta = gj.axis("eta", [1, 2, 4, 8])
        rules = {str(k): gj.GTDb(alpha, eta=eta, lam=k / 5, theta_radius=10, x_radius=10) for k in range(algorithms)}
        options = {"steps": steps, "at": steps // 1000, "seeds": SEEDS // 4, "progress": False}
        return seconds(partial(gj.simulate, problem, rules, out=out, **options))

    with tempfile.TemporaryDirectory() as top:
        print(f"{first}: {study(f'{top}/first', **first):.1f} s", flush=True)
        for name in changes:
            more = first | {name: first[name] * 5 // 4}
            grown = study(shutil.copytree(f"{top}/first", f"{top}/{name}"), **more)
            fresh = study(f"{top}/fresh-{name}", **more)
            print(f"  a quarter more {name}: {grown:.1f} s of {fresh:.1f} s afresh, {grown / fresh:.0%}", flush=True)


def main(parts):
    print(machine())
    work = WORKLOADS["grid"]
    simulate = partial(gj.simulate, work.chains().problem(), work.algorithm(), steps=100_000, progress=False)
    if "storing" in parts:
        minute = partial(simulate, seeds=SEEDS)
        minute(seeds=64)
        with tempfile.TemporaryDirectory() as folder:
            plain, stored = seconds(minute), seconds(partial(minute, out=folder))
        print(f"in memory {plain:.1f} s, stored {stored:.1f} s: {stored / plain - 1:+.1%}", flush=True)
    if "growing" in parts:
        narrow = {"alphas": 16, "algorithms": 4, "steps": 100_000}
        growing(work.chains().problem(), narrow, narrow)
        growing(work.chains().problem(), narrow | {"alphas": 64, "algorithms": 1}, ["alphas"])
    if "scaling" not in parts:
        return
    one, two = on_workers(simulate, 1), on_workers(simulate, 2)
    print(f"one single-core worker {one:.1f} s, two {two:.1f} s: {one / two:.2f}×", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        share = partial(simulate, steps=1000, seeds=10**7 // work.pairs, out=folder, shard=(1, 100))
        print(f"planning 10⁷ runs and computing one shard in 100: {seconds(share):.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:] or ("storing", "growing", "scaling"))

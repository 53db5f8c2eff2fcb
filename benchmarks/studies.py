"""What storing a study costs, how it scales over Dask workers, and how long 10⁷ runs take to schedule.

python benchmarks/studies.py
"""

import os
import tempfile
import time
from functools import partial

from dask.distributed import Client, LocalCluster
from workloads import WORKLOADS, machine

import gtdjax as gj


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


def main():
    print(machine())
    work = WORKLOADS["grid"]
    simulate = partial(gj.simulate, work.chains().problem(), work.algorithm(), steps=100_000, progress=False)
    minute = partial(simulate, seeds=6400)
    minute(seeds=64)
    with tempfile.TemporaryDirectory() as folder:
        plain, stored = seconds(minute), seconds(partial(minute, out=folder))
    print(f"in memory {plain:.1f} s, stored {stored:.1f} s: {stored / plain - 1:+.1%}", flush=True)
    one, two = on_workers(simulate, 1), on_workers(simulate, 2)
    print(f"one single-core worker {one:.1f} s, two {two:.1f} s: {one / two:.2f}×", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        share = partial(simulate, steps=1000, seeds=10**7 // work.pairs, out=folder, shard=(1, 100))
        print(f"planning 10⁷ runs and computing one shard in 100: {seconds(share):.1f} s")


if __name__ == "__main__":
    main()

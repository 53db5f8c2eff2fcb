"""The time and peak memory of reading large problems, each in a fresh process.

python benchmarks/reading.py
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from workloads import machine

import gtdjax as gj

ACTIONS = 10


def transition_list(states, branching, named):
    rng = np.random.default_rng(0)
    state, action, rank = np.indices((states, ACTIONS, branching)).reshape(3, -1)
    following = (state + 1 + rank * (1 + action)) % states
    names = np.array([f"ward {index}x" for index in range(states)]) if named else np.arange(states)
    chances = rng.dirichlet(np.ones(branching), states * ACTIONS).ravel()
    columns = {"idstatefrom": names[state], "idaction": action, "idstateto": names[following]}
    return pd.DataFrame(columns | {"probability": chances, "reward": rng.normal(size=len(state))})


def wide_table(states, branching):
    rows = transition_list(states, branching, named=True)
    return rows.pivot_table("probability", ["idstatefrom", "idaction"], "idstateto", "sum", fill_value=0).reset_index()


FILES = {
    "a list, numbered": (lambda: transition_list(4000, 40, False), {}),
    "a list, named": (lambda: transition_list(3200, 40, True), {}),
    "a list, with semicolons and decimal commas": (
        lambda: transition_list(4000, 40, False),
        {"sep": ";", "decimal": ","},
    ),
    "a list of short numbers": (lambda: transition_list(10_000, 40, False).assign(probability=0.025, reward=1), {}),
    "a wide table, full": (lambda: wide_table(800, 800), {}),
    "a wide table, mostly zeros": (lambda: wide_table(2000, 3), {"float_format": "%.6g"}),
}


def measure(path):
    started = time.perf_counter()
    tables = gj.problems.read_tables(transitions=path)
    read = time.perf_counter()
    uniform = np.full(tables["transitions"].shape[:2], 1 / ACTIONS)
    if "states" in tables:
        tables["states"] = list(tables["states"])
    gj.Problem.from_mdp(**{"rewards": 1} | tables, target=uniform, behavior=uniform, discount=0.9, features=uniform)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([read - started, time.perf_counter() - read, peak]))


def in_fresh_process(*arguments):
    return subprocess.run([sys.executable, __file__, *arguments], check=True, stdout=subprocess.PIPE).stdout


def main():
    print(f"{machine()}\n\n| CSV file | size | `read_tables` | `from_mdp` | memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "transitions.csv"
        for name in FILES:
            in_fresh_process(path, name)
            read, built, peak = json.loads(in_fresh_process(path))
            size = path.stat().st_size / 1e6
            print(f"| {name} | {size:.0f} MB | {read:.1f} s | {built:.1f} s | {peak:.1f} GB |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [path, name]:
            table, options = FILES[name]
            table().to_csv(path, index=False, **options)
        case [path]:
            measure(path)
        case _:
            main()

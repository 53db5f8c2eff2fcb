"""Tables of algorithms at their best settings."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from gtdjax.analysis import intervals, scoring
from gtdjax.analysis.scoring import Best, Names, Ranking

RESOLVED = "_resolved"


def best_settings(bests: Mapping[Names, Best], ranking: Ranking) -> pd.DataFrame:
    settings = _settings([each.setting for each in bests.values()])
    rows = []
    for each in bests.values():
        found = map(float, ranking.aggregate.of(each.runs))
        outcome = {"diverged": float(each.there.diverged.mean()), "on_edge": ", ".join(each.on_edge)}
        rows.append(dict(zip((ranking.name, "low", "high"), found, strict=True)) | outcome)
    table = pd.concat([settings, pd.DataFrame(rows)], axis=1).set_axis(_index(list(bests), "algorithm"))
    problems = [names[:-1] for names in bests]
    costs = scoring.sign(ranking.metric) * table[ranking.name].to_numpy()
    return table.iloc[np.lexsort((costs, [problems.index(each) for each in problems]))]


def _settings(rows: list[dict[str, float]]) -> pd.DataFrame:
    """A column of resolved values is kept only where it tells more than the labels do, and is then complete."""
    table = pd.DataFrame(rows, index=range(len(rows)))
    for column in [name for name in table if name.endswith(RESOLVED)]:
        plain = column.removesuffix(RESOLVED)
        labels = table[plain] if plain in table else table[column]
        table[column] = table[column].fillna(labels)
        if table[column].equals(labels.fillna(table[column]).astype(float)):
            table[plain] = table.pop(column)
    return table


def _index(names: list[Names], *last: str) -> pd.Index:
    if len(names[0]) == len(last) == 1:
        return pd.Index([name for (name,) in names], name=last[0])
    return pd.MultiIndex.from_tuples(names, names=["problem", *last][-len(names[0]) :])


def across_problems(bests: Mapping[Names, Best], ranking: Ranking) -> pd.DataFrame:
    if len(next(iter(bests))) < 2:
        raise ValueError("summary needs the whole tree that compare.run gives; for one problem, use best")
    found = {names: list(map(float, ranking.aggregate.of(each.runs))) for names, each in bests.items()}
    long = pd.DataFrame(found.values(), _index(list(found), "algorithm"), ["", "_low", "_high"])
    problems = long.index.unique("problem")
    table = pd.DataFrame({f"{problem}{end}": long.loc[problem, end] for problem in problems for end in long})
    ranks = table[problems].rank(ascending=scoring.sign(ranking.metric) > 0)
    return table.assign(mean_rank=ranks.mean(axis=1, skipna=False)).sort_values("mean_rank", kind="stable")


def differences(bests: Mapping[Names, Best], ranking: Ranking) -> pd.DataFrame:
    pairs = [pair for pair in itertools.combinations(bests, 2) if pair[0][:-1] == pair[1][:-1]]
    if not pairs:
        raise ValueError("paired_differences needs at least two algorithms")
    rows = []
    for first, second in pairs:
        one, other = xr.align(bests[first].runs, bests[second].runs)
        intervals.require_seeds(one.sizes["seed"])
        rows.append(list(map(float, ranking.aggregate.of(one - other))))
    index = _index([(*first, second[-1]) for first, second in pairs], "first", "second")
    return pd.DataFrame(rows, index, ["difference", "low", "high"])

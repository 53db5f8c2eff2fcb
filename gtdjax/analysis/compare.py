"""Comparing algorithms at their best settings.

The functions take a result, or a dict of results by name. They rank by ``rmsve`` unless told otherwise, since each
λ has its own ``rmspbe``. A run that diverged scores ``inf``, and so does its setting.
"""

import itertools
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gtdjax.analysis import intervals
from gtdjax.core import datasets
from gtdjax.core.checks import one_of
from gtdjax.core.sweeps import Sweep, select
from gtdjax.problems.instances import read_seeds
from gtdjax.simulation.simulate import simulate

__all__ = ["best", "paired_differences", "rerun_best", "scores", "to_csv", "to_latex"]

MAXIMISED = ("average_reward", "eta_estimate")
NATURAL_ENDS = ("lam", "zeta", "decay")
"""For these, 0 and 1 are the ends of the range, not just of the grid."""


def by_algorithm(results: Any) -> dict[str, xr.Dataset]:
    if isinstance(results, xr.Dataset):
        if "algorithm" in results.dims:
            return {name: datasets.one_algorithm(results, name) for name in results.algorithm.values.tolist()}
        own = results.algorithm.item() if "algorithm" in results.coords else results.attrs.get("algorithm", "result")
        return {own if "algorithm" in results.coords else own.partition("(")[0]: results}
    if not isinstance(results, Mapping) or not all(isinstance(each, xr.Dataset) for each in results.values()):
        raise ValueError("results must be the Dataset that simulate gives, or a dict of them by name")
    return dict(results)


def scores(result: xr.Dataset, metric: str = "rmsve", score: str = "auc") -> xr.DataArray:
    """One number for each run: the area under its curve divided by its length (``"auc"``), or its ``"final"`` value.

    The area is exact if the result has the statistic ``mean_<metric>``; otherwise it is the trapezoid rule's.
    """
    exact = one_of("score", score, ("auc", "final")) == "auc" and f"mean_{metric}" in result
    if exact:
        values = result[f"mean_{metric}"]
    else:
        curves = [str(name) for name, each in result.items() if "step" in each.dims and "feature" not in each.dims]
        curve = result[one_of("recorded metric", metric, curves)]
        if metric.startswith("average_") and metric not in MAXIMISED:
            # An average has no value until it has begun.
            curve = curve.dropna("step", how="all")
        length = int(curve.step[-1] - curve.step[0])
        with np.errstate(over="ignore", invalid="ignore"):
            values = curve.integrate("step") / length if score == "auc" and length else curve.isel(step=-1, drop=True)
    worst = -np.inf if metric in MAXIMISED else np.inf
    return values.where(np.isfinite(values) & ~result.diverged, worst).rename(f"{metric}_{score}")


def best_cell(runs: xr.DataArray, metric: str) -> dict[str, int]:
    """The position of the setting whose mean score is best. Among settings that all diverge, fewest runs do."""
    with np.errstate(over="ignore"):
        mean = runs.mean("seed", skipna=False).values * (-1 if metric in MAXIMISED else 1)
    first = np.lexsort(((runs == np.inf).sum("seed").values.ravel(), mean.ravel()))[0]
    dims = [str(dim) for dim in runs.dims if dim != "seed"]
    return dict(zip(dims, map(int, np.unravel_index(first, mean.shape)), strict=True))


def best(results: Any, metric: str = "rmsve", score: str = "auc", confidence: float = 0.95) -> pd.DataFrame:
    """A table of each algorithm's best setting, best first.

    It has the setting, the mean score with its interval, the share of runs that diverged there, and ``on_edge``:
    the axes on whose first or last value the best lies, so that the grid may be too narrow. The score is biased
    by the selection; ``rerun_best`` removes that.
    """
    rows = {}
    axes: dict[str, Any] = {}
    for name, result in by_algorithm(results).items():
        runs = scores(result, metric, score)
        cell = best_cell(runs, metric)
        setting = {dim: result[dim].values[index].item() for dim, index in cell.items()}
        edges = [dim for dim, value in setting.items() if _on_edge(dim, value, result[dim].values)]
        outcome = _summary(runs.isel(cell), confidence) | {"diverged": float(result.diverged.isel(cell).mean())}
        rows[name], axes = setting | outcome | {"on_edge": ", ".join(edges)}, axes | setting
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("algorithm")
    table = table[[*axes, *(column for column in table if column not in axes)]]
    return table.sort_values(f"{metric}_{score}", ascending=metric not in MAXIMISED, kind="stable")


def _on_edge(dim: str, value: float, labels: np.ndarray) -> bool:
    natural = value in (0, np.inf) or (value == 1 and dim.endswith(NATURAL_ENDS))
    return len(labels) > 1 and value in (labels.min(), labels.max()) and not natural


def _summary(runs: xr.DataArray, confidence: float) -> dict[str, float]:
    if np.isinf(runs).any():
        return dict.fromkeys((str(runs.name), "low", "high"), float(runs[np.isinf(runs)][0]))
    if runs.sizes["seed"] < intervals.FEWEST_SEEDS:
        return {str(runs.name): float(runs.mean()), "low": np.nan, "high": np.nan}
    return dict(zip((str(runs.name), "low", "high"), map(float, intervals.of_mean(runs, confidence)), strict=True))


def rerun_best(
    problem: Any,
    algorithms: Any,
    results: Any,
    *,
    seeds: Any,
    metric: str = "rmsve",
    score: str = "auc",
    **options: Any,
) -> xr.Dataset:
    """Simulate each algorithm's best setting on fresh seeds, which removes the bias of having selected it.

    ``algorithms`` is what gave ``results``. ``seeds`` is a count, of seeds after those used, or a list. The steps
    and the recording are those of ``results``, unless ``options`` for ``simulate`` say otherwise.
    """
    named, chosen = by_algorithm(results), {}
    given = algorithms if isinstance(algorithms, Mapping) else dict.fromkeys(named, algorithms)
    for name, result in named.items():
        algorithm = given[one_of("algorithm", name, given)]
        cell = best_cell(scores(result, metric, score), metric)
        chosen[name] = select(
            algorithm, {dim: _position(result, cell, dim, labels) for dim, labels in Sweep.of(algorithm).axes.items()}
        )
    used = np.concatenate([result.seed.values for result in named.values()])
    fresh = read_seeds(seeds) + (used.max() + 1 if np.ndim(seeds) == 0 else 0)
    if np.isin(fresh, used).any():
        raise ValueError(f"seeds must be fresh, but {fresh[np.isin(fresh, used)][0]} was used to select the settings")
    settings = {"steps": result.attrs["steps"], "dtype": result.attrs["dtype"], "record": ()}
    if metric in result:
        settings |= {"record": [metric], "at": result.step.values}
    if f"mean_{metric}" in result:
        settings |= {"window": result.attrs["window"], "statistics": [f"mean_{metric}"]}
    return simulate(problem, chosen, seeds=fresh, **settings | options)


def _position(result: xr.Dataset, cell: dict[str, int], dim: str, labels: np.ndarray) -> int:
    """Where the best value lies on the algorithm's own axis, of which the result may be a selection."""
    if dim not in result.coords:
        raise ValueError(f"the algorithm sweeps {dim!r}, but the result does not say at which value it was run")
    if np.array_equal(result[dim].values, labels):
        return cell[dim]
    value = result[dim].isel(cell, missing_dims="ignore").item()
    if value not in labels:
        raise ValueError(f"the best {dim} is {value:g}, which is not on the algorithm's axis")
    return int(np.argmax(labels == value))


def paired_differences(
    results: Any, metric: str = "rmsve", score: str = "auc", confidence: float = 0.95
) -> pd.DataFrame:
    """For each pair of algorithms at their best settings, the mean over seeds of first − second, with its interval.

    The algorithms saw the same trajectories, so pairing by seed removes the noise that they share. The difference
    is ±``inf`` if one of the two diverged on a seed, and NaN if both did.
    """
    runs = {name: scores(result, metric, score) for name, result in by_algorithm(results).items()}
    runs = {name: each.isel(best_cell(each, metric), drop=True) for name, each in runs.items()}
    if len(runs) < 2:
        raise ValueError("paired_differences needs at least two algorithms")
    rows = {}
    for first, second in itertools.combinations(runs, 2):
        pair = xr.align(runs[first], runs[second])
        intervals.require_seeds(pair[0].sizes["seed"])
        if all(np.isfinite(each).all() for each in pair):
            rows[first, second] = list(map(float, intervals.of_mean(pair[0] - pair[1], confidence)))
        else:
            rows[first, second] = [float(pair[0].mean()) - float(pair[1].mean())] * 3
    index = pd.MultiIndex.from_tuples(rows, names=("first", "second"))
    return pd.DataFrame(list(rows.values()), index, ["difference", "low", "high"])


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    return table.reset_index() if any(table.index.names) else table


def _saved(text: str, path: Any) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def to_csv(table: pd.DataFrame, path: Any = None) -> str:
    """The table as CSV, also written to ``path`` if given. Text that a spreadsheet would run gets an apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return _saved(_flat(table).map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n"), path)


# Unicode spells λ "lamda".
_GREEK = {letter: unicodedata.name(letter).split()[-1].lower().replace("md", "mbd") for letter in "αβγδεζηθκλμξπρστφψ"}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {letter: f"$\\{name}$" for letter, name in _GREEK.items()}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def to_latex(table: pd.DataFrame, path: Any = None, digits: int = 3) -> str:
    """The table as a LaTeX ``tabular`` for the booktabs package, also written to ``path`` if given."""

    def cell(value: Any) -> str:
        if isinstance(value, str | bool | np.bool_ | int | np.integer):
            return str(value).translate(_LATEX)
        if not np.isfinite(value):
            return "--" if np.isnan(value) else r"$\infty$" if value > 0 else r"$-\infty$"
        mantissa, _, exponent = f"{value:.{digits}g}".partition("e")
        return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"

    flat = _flat(table)
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in flat.dtypes)
    header, *rows = (
        " & ".join(map(cell, row)) + r" \\" for row in (map(str, flat.columns), *flat.itertuples(index=False))
    )
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return _saved("\n".join(lines) + "\n", path)

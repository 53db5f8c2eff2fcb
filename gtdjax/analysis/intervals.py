"""Confidence intervals over seeds. A run that diverged makes its cell ``inf``, and is never skipped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import xarray as xr

from gtdjax.core.checks import plain_number

FEWEST_SEEDS = 3
JACKKNIFE_GROUPS = 40


class Interval(NamedTuple):
    value: xr.DataArray
    low: xr.DataArray
    high: xr.DataArray

    def named(self, name: str) -> dict[str, xr.DataArray]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def require_seeds(count: int) -> None:
    if count < FEWEST_SEEDS:
        raise ValueError(f"an interval needs at least {FEWEST_SEEDS} seeds, and there are {count}; use 30 or more")


def read_confidence(confidence: Any) -> float:
    return plain_number("confidence", confidence, 0, 1, "()")


def _around(value: xr.DataArray, error: xr.DataArray, count: int, confidence: float) -> Interval:
    with np.errstate(invalid="ignore"):
        reach = scipy.special.stdtrit(count - 1, (1 + read_confidence(confidence)) / 2) * error
        return Interval(value, *((value + side * reach).where(np.isfinite(value), value) for side in (-1, 1)))


def of_mean(samples: xr.DataArray, confidence: float) -> Interval:
    """Student's interval."""
    require_seeds(count := samples.sizes.get("seed", 1))
    with np.errstate(invalid="ignore", over="ignore"):
        mean = samples.mean("seed", skipna=False)
        error = samples.std("seed", ddof=1, skipna=False) / np.sqrt(count)
    return _around(mean.where((abs(samples) < np.inf).all("seed"), np.inf), error.fillna(np.inf), count, confidence)


def of_share(events: xr.DataArray, confidence: float) -> Interval:
    """Clopper and Pearson's exact interval."""
    hits, count, tail = events.sum("seed"), events.sizes["seed"], (1 - read_confidence(confidence)) / 2
    low = scipy.special.betaincinv(np.maximum(hits, 1), count - hits + 1, tail)
    high = scipy.special.betaincinv(hits + 1, np.maximum(count - hits, 1), 1 - tail)
    return Interval(hits / count, low.where(hits > 0, 0), high.where(hits < count, 1))


def of_norm(samples: xr.DataArray, confidence: float) -> Interval:
    """Of the length of the mean of vectors, by the spread along that mean."""
    with np.errstate(all="ignore"):
        mean = samples.mean("seed", skipna=False)
        length = (mean**2).sum("feature", skipna=False) ** 0.5
        along = xr.dot(samples, (mean / length).where(length != 0, 0), dim="feature")
    value, low, high = of_mean(along, confidence)
    return Interval(value, low.clip(min=0), high)


def by_jackknife(statistic: Callable[[Any], xr.DataArray], runs: Any, confidence: float) -> Interval:
    """Of any function of the runs, by leaving out groups of seeds. It allows for cells sharing their seeds."""
    require_seeds(count := runs.sizes["seed"])
    groups = np.arange(count) % min(count, JACKKNIFE_GROUPS)
    others = xr.concat([statistic(runs.isel(seed=groups != group)) for group in np.unique(groups)], "seed")
    error = others.std("seed", skipna=False) * np.sqrt(others.sizes["seed"] - 1)
    return _around(statistic(runs), error, others.sizes["seed"], confidence)

"""One number for the runs of many seeds, with its interval; and bands that hold a share of the runs."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.stats
import xarray as xr

from gtdjax.analysis import intervals
from gtdjax.analysis.intervals import Interval
from gtdjax.core.checks import one_of, plain_number

AGGREGATES: dict[str, Callable[..., np.ndarray]] = {
    "mean": np.mean,
    "median": np.median,
    "iqm": functools.partial(scipy.stats.trim_mean, proportiontocut=0.25),
}

RESAMPLES = 2000
NUMBERS_AT_ONCE = 2**22

FEWEST_FOR_BOOTSTRAP = 10
"""With fewer seeds, its intervals are far too narrow."""

HUGE = 1e250
"""Stands in for ``inf``, between which and a number no quantile can be interpolated."""


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """``interval`` is "student" or "bootstrap". By default the mean has Student's, which holds with few seeds."""

    name: str = "mean"
    interval: str | None = None
    confidence: float = 0.95

    def __post_init__(self) -> None:
        one_of("aggregate", self.name, AGGREGATES)
        intervals.read_confidence(self.confidence)
        if self.interval is not None:
            one_of(f"interval of the {self.name}", self.interval, ["bootstrap", *["student"] * (self.name == "mean")])

    def value(self, samples: xr.DataArray) -> xr.DataArray:
        """Over ``seed``, if there is one. No run is skipped."""
        with np.errstate(over="ignore", invalid="ignore"):
            return samples.reduce(AGGREGATES[self.name], "seed") if "seed" in samples.dims else samples

    def of(self, samples: xr.DataArray) -> Interval:
        """The ends are NaN if there are too few seeds."""
        value = self.value(samples)
        is_student = self.name == "mean" and self.interval != "bootstrap"
        if samples.sizes.get("seed", 1) < (intervals.FEWEST_SEEDS if is_student else FEWEST_FOR_BOOTSTRAP):
            ends = [value.where(np.isinf(value))] * 2
        elif is_student:
            ends = list(intervals.of_mean(samples, self.confidence)[1:])
        else:
            ends = [value.copy(data=end) for end in self._bootstrap(samples.transpose(*value.dims, "seed").values)]
        return Interval(value, *(end.where(~np.isinf(value), value) for end in ends))

    def _bootstrap(self, samples: np.ndarray) -> list[np.ndarray]:
        """The percentile interval, which is the same at every call."""
        finite = np.nan_to_num(samples.astype(float), nan=0.0).clip(-HUGE, HUGE)
        # The standard error, which is not used, may overflow.
        with np.errstate(over="ignore", invalid="ignore"):
            found = scipy.stats.bootstrap(
                (finite,),
                AGGREGATES[self.name],
                n_resamples=RESAMPLES,
                batch=max(1, NUMBERS_AT_ONCE // samples.size),
                vectorized=True,
                axis=-1,
                confidence_level=_widened(self.confidence, samples.shape[-1]),
                method="percentile",
                rng=np.random.default_rng(0),
            ).confidence_interval
        ends = (np.where(np.abs(end) > HUGE / 1e20, np.copysign(np.inf, end), end) for end in found)
        return [np.where(np.isnan(samples).any(-1), np.nan, end) for end in ends]


def _widened(confidence: float, count: int) -> float:
    """The level at which percentiles reach as far as Student's interval would, since with few seeds they fall short."""
    reach = intervals.student(count - 1, confidence) * math.sqrt(count / (count - 1))
    return float(1 - 2 * scipy.stats.norm.sf(reach))


def tolerance_band(samples: xr.DataArray, share: float, confidence: float) -> list[np.ndarray]:
    """Two order statistics between which, at this confidence, at least ``share`` of all runs lie, for any law."""
    share = plain_number("share", share, 0, 1, "()")
    count = samples.sizes.get("seed", 1)

    def left_out(count: int) -> int:
        # The share between the r-th lowest and the r-th highest is the (n − 2r + 1)-th of n uniform numbers.
        return int(count - scipy.stats.binom.ppf(intervals.read_confidence(confidence), count, share)) // 2

    if (rank := left_out(count)) < 1:
        needed = next(more for more in range(count, 10**9) if left_out(more))
        raise ValueError(
            f"a band that holds {share:.4g} of the runs at confidence {confidence:g} needs {needed} seeds, and there "
            f"are {count}; add seeds, or lower share"
        )
    ordered = np.sort(samples.transpose("seed", ...).values, 0)
    return [ordered[rank - 1], ordered[-rank]]

"""Figures. Each function draws on the matplotlib axes ``ax``, or on new ones, and returns them.

A dimension that a figure does not put on an axis gives one line for each value, so select with ``.sel`` first.
"""

from typing import Any

import numpy as np
import scipy.special
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from gtdjax.analysis import compare, intervals, style
from gtdjax.analysis.limit_plots import escape, scaling
from gtdjax.core.checks import one_of

__all__ = ["cloud", "escape", "heat_map", "learning_curves", "scaling", "sensitivity", "trace_tail"]

MEAN_SQUARES = {"distance": "mse", "rmsve": "msve", "rmspbe": "mspbe"}


def _mean_and_band(samples: xr.DataArray, confidence: float) -> intervals.Interval:
    if samples.sizes.get("seed", 1) >= intervals.FEWEST_SEEDS:
        return intervals.of_mean(samples, confidence)
    mean = samples.mean("seed", skipna=False) if "seed" in samples.dims else samples
    return intervals.Interval(mean, mean, mean)


def _root_mean_square(samples: xr.DataArray, confidence: float) -> list[xr.DataArray]:
    with np.errstate(over="ignore"):
        return [end.clip(min=0) ** 0.5 for end in _mean_and_band(samples**2, confidence)]


def learning_curves(
    result: xr.Dataset,
    metric: str = "rmspbe",
    *,
    mean_path: xr.Dataset | None = None,
    moments: xr.Dataset | None = None,
    band: str = "interval",
    log: bool | None = None,
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The mean over seeds against the step, with a band, and ``theory.mean_path`` dashed.

    ``band`` is ``"interval"``, the mean's confidence interval, or ``"quantiles"``, the median and the middle 80% of
    the runs. A mean ends where a run diverges, and the legend says how many did. With ``moments`` from
    ``theory.moments``, the curve is the root of the mean square over seeds, and its exact value is dotted.
    """
    curves = style.variable(result, metric)
    entries = []
    if moments is not None and band != "interval":
        raise ValueError("moments gives a mean square, which has no place among quantiles")
    log = metric not in compare.MAXIMISED if log is None else log
    ax = style.axes_or_new(ax)
    for cell, label, look in style.lines(curves, "seed", "step"):
        own = curves.isel(cell)
        if moments is not None:
            found: Any = _root_mean_square(own, confidence)
            exact = style.matching(moments[MEAN_SQUARES[one_of("metric with moments", metric, MEAN_SQUARES)]], own)
            exact = exact.mean("seed") if "seed" in exact.dims else exact
            ax.plot(exact.step, style.shown(exact) ** 0.5, color="black", linestyle=":", linewidth=1.2, zorder=3)
        elif one_of("band", band, ("interval", "quantiles")) == "interval":
            found = _mean_and_band(own, confidence)
        else:
            found = np.quantile(own.transpose("seed", "step").values, [0.5, 0.1, 0.9], axis=0, method="nearest")
        line = style.draw(ax, own.step, found, look | {"marker": None}, log)
        lost = float((own == np.inf).any("step").mean())
        entries.append((line, f"{label} ({lost:.0%} diverged)".strip() if lost else label))
        if mean_path is not None and (path := style.matching(style.variable(mean_path, metric), own)).notnull().any():
            path = path.mean("seed") if "seed" in path.dims else path
            ax.plot(
                path.step, style.shown(path), color=look["color"] if label else "black", linestyle="--", linewidth=1
            )
    ax.set_yscale("log" if log else "linear")
    ax.ticklabel_format(axis="x", scilimits=(-3, 5), useMathText=True)
    if mean_path is not None:
        entries.append((style.PREDICTION, "mean path"))
    if moments is not None:
        entries.append((Line2D([], [], color="black", linestyle=":", linewidth=1.2), "exact"))
    label = style.title(metric) + (", root mean square over seeds" if moments is not None else "")
    return style.finish(ax, "step", label, entries)


def sensitivity(
    result: xr.Dataset,
    x: str = "alpha",
    *,
    lines: str | None = None,
    metric: str = "rmsve",
    score: str = "auc",
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The mean score against the axis ``x``, at the best values of the other axes.

    There is one line for each value of the axis ``lines``, or else for each algorithm. A line has a gap where
    even the best setting has a run that diverged.
    """
    runs, ax, entries = compare.scores(result, metric, score), style.axes_or_new(ax), []
    axes = [str(dim) for dim in runs.dims if dim != "seed"]
    kept = [one_of("axis", dim, axes) for dim in (x, lines or "algorithm") if dim != "algorithm" or dim in axes]
    sign = -1 if metric in compare.MAXIMISED else 1
    with np.errstate(over="ignore"):
        means = sign * runs.mean("seed", skipna=False)
    if others := [dim for dim in axes if dim not in kept]:
        runs = runs.isel(means.argmin(others))
    runs = runs.sortby(x)
    for cell, label, look in style.lines(runs, "seed", x):
        value, low, high = _mean_and_band(runs.isel(cell), confidence)
        # Near divergence an error's interval is wider than the error itself, and says nothing.
        found = value, low.where((low > value / 2) | (sign < 0)), high
        entries.append(
            (style.draw(ax, runs[x], found, look | {"marker": look["marker"] if lines is None else None}, False), label)
        )
    if runs[x].min() > 0 and runs[x].max() >= 20 * runs[x].min():
        ax.set_xscale("log")
    if sign > 0 and metric in result and np.isfinite(start := float(result[metric].isel(step=0).mean())) and start:
        # Near divergence the scores are huge, and would flatten all the rest.
        ax.set_ylim(0, max(1.15 * start, 1.5 * float(np.nan_to_num(means.min(), posinf=0))))
    return style.finish(ax, style.title(x), style.title(runs.name), entries)


def _plane(values: xr.DataArray, x: str, y: str) -> list[np.ndarray]:
    """The coordinates and the values of a two-dimensional grid, which may be sheared, as α × ratio is."""
    if values.ndim != 2 or min(values.shape) < 2:
        raise ValueError(
            f"a heat map needs two axes of two or more values, but has {dict(values.sizes)}; use .sel or .mean"
        )
    values = values.sortby([dim for dim in values.dims if dim in values.coords])
    names = [one_of("coordinate", name, map(str, values.coords)) for name in (x, y)]
    return [each.transpose(*values.dims).values for each in xr.broadcast(values[names[0]], values[names[1]], values)]


def _corners(centres: np.ndarray) -> np.ndarray:
    wide = np.pad(np.log(centres), 1, "reflect", reflect_type="odd")
    return np.exp((wide[1:, 1:] + wide[:-1, 1:] + wide[1:, :-1] + wide[:-1, :-1]) / 4)


def heat_map(
    values: xr.DataArray,
    *,
    stability: xr.Dataset | None = None,
    x: str = "alpha",
    y: str = "beta",
    ax: Axes | None = None,
) -> Axes:
    """``values`` over the (α, β) plane, with the mean-square stability boundary of ``theory.stationary_moments``.

    A ``seed`` dimension is averaged. Cells that are ``inf`` are hatched as diverged, and those that are NaN are
    grey, as not mixed. The colours span at most six orders of magnitude. The boundary is interpolated between
    the cells of ``stability``, which may be a finer grid than ``values``.
    """
    with np.errstate(over="ignore"):
        values = values.mean("seed", skipna=False) if "seed" in values.dims else values
    xs, ys, grid = _plane(values, x, y)
    if min(xs.min(), ys.min()) <= 0:
        raise ValueError(f"a heat map has logarithmic axes, so {x} and {y} must be positive")
    ax, corners, finite = style.axes_or_new(ax), (_corners(xs), _corners(ys)), grid[np.isfinite(grid)]
    wide = finite.size and finite.min() > 0 and finite.max() > 30 * finite.min()
    norm = LogNorm(finite.min(), min(finite.max(), 1e6 * finite.min())) if wide else None
    mesh = ax.pcolormesh(*corners, np.ma.masked_invalid(grid), norm=norm, cmap="viridis")
    extend = "max" if norm and finite.max() > norm.vmax else "neither"
    ax.figure.colorbar(mesh, ax=ax, label=style.title(values.name or ""), extend=extend)
    entries: list[tuple[Any, str]] = []
    for mask, label, colour, hatch in (
        (np.isinf(grid), "diverged", "white", "xxx"),
        (np.isnan(grid), "not mixed", "0.8", None),
    ):
        if mask.any():
            cells = np.ma.masked_array(np.zeros(grid.shape), ~mask)
            ax.pcolor(*corners, cells, cmap=ListedColormap([colour]), hatch=hatch, edgecolor="0.55", linewidth=0)
            entries.append((Patch(facecolor=colour, hatch=hatch, edgecolor="0.55"), label))
    if stability is not None:
        *plane, radius = _plane(style.matching(stability.spectral_radius, values), x, y)
        if radius.min() < 1 <= radius.max():
            ax.contour(*plane, np.cbrt(radius - 1), [0], colors=style.PALETTE[1], linewidths=2)
            entries.append((Line2D([], [], color=style.PALETTE[1], linewidth=2), "exact stability boundary"))
    ax.set(
        xscale="log", yscale="log", xlim=(corners[0].min(), corners[0].max()), ylim=(corners[1].min(), corners[1].max())
    )
    ax.set(xlabel=style.title(x), ylabel=style.title(y))
    if entries:
        ax.legend(*zip(*entries, strict=True), fontsize="small", loc="lower right", framealpha=0.9)
    return ax


def cloud(
    theta: xr.DataArray,
    *,
    prediction: xr.Dataset | None = None,
    optimum: Any = None,
    features: tuple[int, int] = (0, 1),
    mass: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Two components of stationary iterates, such as ``final_theta``, with the ellipse predicted to hold ``mass``."""
    if "feature" not in theta.dims or len(features) != 2 or max(features) >= theta.sizes["feature"]:
        raise ValueError(f"a cloud needs two of θ's features; got {features} of {theta.sizes.get('feature', 0)}")
    ax, pair, entries = style.axes_or_new(ax), list(features), []
    for cell, label, look in style.lines(theta, "seed", "step", "feature"):
        points = style.shown(theta.isel(cell).transpose("feature", ...).values[pair]).reshape(2, -1)
        ax.scatter(
            points[0], points[1], s=5, alpha=0.35, color=look["color"], linewidths=0, rasterized=points.size > 20_000
        )
        entries.append(
            (Line2D([], [], color=look["color"], marker="o", linestyle="none", markersize=4), label or "iterates")
        )
        if (
            prediction is not None
            and np.isfinite((own := style.matching(prediction, theta.isel(cell))).theta_cov).all()
        ):
            variances, directions = np.linalg.eigh(own.theta_cov.values[np.ix_(pair, pair)])
            angles, radii = (
                np.linspace(0, 2 * np.pi, 200),
                np.sqrt(variances.clip(0) * scipy.special.chdtri(2, 1 - mass)),
            )
            ring = own.theta_mean.values[pair, None] + directions * radii @ [np.cos(angles), np.sin(angles)]
            ax.plot(*ring, color="black", linestyle="--", linewidth=1)
    entries += [(style.PREDICTION, f"predicted {mass:.0%} ellipse")] * (prediction is not None)
    if optimum is not None:
        entries.append((ax.plot(*np.asarray(optimum)[pair], "k*", markersize=9)[0], "optimum"))
    return style.finish(ax, f"θ[{pair[0]}]", f"θ[{pair[1]}]", entries)


def trace_tail(result: xr.Dataset, *, index: Any = None, ax: Axes | None = None) -> Axes:
    """P(‖e‖ > t) from the statistic ``trace_tail``, with slopes from ``theory.trace_tail_index`` dashed."""
    tails, ax, entries = style.variable(result, "trace_tail"), style.axes_or_new(ax), []
    tails = (tails.mean("seed") if "seed" in tails.dims else tails).sortby("threshold")
    for cell, label, look in style.lines(tails, "threshold"):
        own = tails.isel(cell)
        own = own[own > 0]
        entries.append((ax.plot(own.threshold, own, linewidth=1.4, markersize=3, **look)[0], label))
        kappa = np.inf if index is None else float(style.matching(xr.DataArray(index), own))
        if np.isfinite(kappa) and own.size > 3:
            anchor = own[own.size // 2]
            reach = own.threshold[own.size // 4 :]
            ax.plot(
                reach,
                float(anchor) * (reach / float(anchor.threshold)) ** -kappa,
                color="black",
                linestyle="--",
                linewidth=0.9,
            )
    ax.set(xscale="log", yscale="log")
    return style.finish(ax, "t", "P(‖e‖ > t)", entries + [(style.PREDICTION, "exact tail index")] * (index is not None))

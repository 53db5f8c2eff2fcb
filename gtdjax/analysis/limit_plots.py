"""The figures of a limit study."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from gtdjax.analysis import estimates, style, trends
from gtdjax.core import datasets
from gtdjax.core.checks import one_of

UPPER_BOUND = Line2D([], [], color="0.3", marker="v", fillstyle="none", linestyle="none", markersize=5)
NO_INTERVAL = Line2D([], [], color="0.3", marker="o", fillstyle="none", linestyle="none", markersize=4)
INFINITE = Line2D([], [], color="0.3", marker="x", linestyle="none", markersize=5)


def scaling(
    study: xr.Dataset,
    quantity: str = "bias_norm",
    *,
    prediction: xr.Dataset | Mapping[str, xr.Dataset] | None = None,
    x: str = "alpha",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A quantity of ``limits.study``, such as ``bias_norm`` or ``variance``, against a stepsize.

    The legend gives each line's fitted slope. A bias below the noise is drawn as its upper bound, and a value with
    no finite interval is hollow. An infinite one is a cross at the top. ``prediction`` comes from
    ``theory.stationary_moments`` or ``theory.gaussian_moments``; for several algorithms it is a dict of those.
    """
    values = style.variable(study, quantity)
    if "feature" in values.dims:
        raise ValueError(f"{quantity} has a value for each feature; draw one of {', '.join(trends.QUANTITIES)}")
    if not values.dims:
        raise ValueError(f"this study is a single cell, so there is no {x} to draw {quantity} against")
    along = one_of("axis", x, map(str, values.dims))
    ax = style.axes_or_new(ax)
    entries: list[tuple[Artist, str]] = []
    if prediction is not None and not isinstance(prediction, xr.Dataset):
        prediction = datasets.joined(prediction, {})
    has_bounds = False
    for cell, text, look in style.lines(ax, study, values, along, label=label):
        own = study.isel(cell)
        value, low, high = (style.shown(own[quantity + end]) for end in ("", "_low", "_high"))
        is_bound = (low == 0) & (high > 0) & (quantity == "bias_norm")
        is_open = np.isnan(high)
        is_infinite = np.isinf(own[quantity].values)
        places = own[along].values
        marks: style.Look = look | {"linestyle": "none", "markersize": 4}
        points = np.where(is_bound | is_open, np.nan, value)
        bars = [points - np.maximum(low, points / 10), high - points]
        drawn = ax.errorbar(places, points, bars, capsize=2, **marks)
        entries.append((drawn[0], (text or "simulation") + _slope(own, quantity, along)))
        if prediction is not None and _has_cell(prediction, own):
            curve = _predicted(style.matching(prediction, own[quantity]), own, quantity)
            # A first-order prediction stays finite where the moment is not.
            curve = curve.where(~curve[along].isin(places[is_infinite])).sortby(along)
            colour = look["color"] if text else "black"
            ax.plot(curve[along], style.shown(curve), color=colour, linestyle="--", linewidth=1)
        if is_open.any():
            ax.plot(places[is_open], value[is_open], fillstyle="none", **marks)
        if is_infinite.any():
            top = np.full(is_infinite.sum(), 0.97)
            ax.plot(places[is_infinite], top, "x", color=look["color"], transform=ax.get_xaxis_transform())
        if is_bound.any():
            ax.plot(places[is_bound], high[is_bound], "v", color=look["color"], fillstyle="none", markersize=6)
            has_bounds = True
    is_positive = (style.shown(values) > 0).any() or has_bounds
    ax.set(xscale="log", yscale="log" if is_positive else "linear")
    style.readable_ticks(ax.xaxis)
    if is_positive:
        style.readable_ticks(ax.yaxis)
    if has_bounds:
        entries.append((UPPER_BOUND, "upper bound"))
    if (np.isfinite(values) & np.isinf(study[f"{quantity}_high"])).any():
        entries.append((NO_INTERVAL, "no finite interval"))
    if values.isnull().any():
        entries.append((Line2D([], [], linestyle="none"), f"{int(values.isnull().sum())} of {values.size} not mixed"))
    if np.isinf(values).any():
        entries.append((INFINITE, "infinite"))
    if prediction is not None:
        # Only the first-order theory has the covariance of the average.
        is_first_order = prediction.get("averaged_cov", xr.DataArray(np.nan)).notnull()
        order = "first-order " if is_first_order.all() else "exact or first-order " if is_first_order.any() else ""
        entries.append((style.PREDICTION, f"{order}prediction"))
    return style.finish(ax, style.title(x), style.title(quantity), entries, beside=len(entries) > 3)


def _has_cell(prediction: xr.Dataset, own: xr.Dataset) -> bool:
    return "algorithm" not in prediction.dims or own.algorithm.item() in prediction.algorithm


def _slope(line: xr.Dataset, quantity: str, along: str) -> str:
    """Of these cells alone."""
    rates = [name for name in trends.STEPSIZES if along in getattr(line.get(f"stepsize_{name}"), "dims", ())]
    if quantity not in trends.QUANTITIES or "run_error" not in line or not rates:
        return ""
    fit = trends.scaling(line, along, line.attrs.get("confidence", 0.95))
    fit = fit.sel(stepsize=along if along in rates else rates[0])
    value, high = (fit[f"{quantity}_slope{end}"].item() for end in ("", "_high"))
    return f", slope {value:.2f} ± {high - value:.2f}" if np.isfinite(high) else ""


def _predicted(prediction: xr.Dataset, study: xr.Dataset, quantity: str) -> xr.DataArray:
    with np.errstate(invalid="ignore"):
        squared_bias = (prediction.bias**2).sum("feature", skipna=False)
        variance = estimates.trace(prediction.theta_cov)
        choices = {"bias_norm": squared_bias**0.5, "variance": variance, "mse": squared_bias + variance}
        if "averaged_cov" in prediction:
            averaged = estimates.trace(prediction.averaged_cov) * study.stepsize_alpha / study.attrs["horizon"]
            choices |= {"averaged_variance": averaged, "averaged_mse": squared_bias + averaged}
    return choices[one_of("predicted quantity", quantity, choices)]


def escape(
    study: xr.Dataset, quantity: str = "escape_probability", *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """An escape probability against ε, with its exact interval, on a scale that ends where one run escapes.

    A curve ends in a triangle on the lower edge, at the first ε from which no run escapes.

    ``quantity`` is ``escape_probability`` (3.33), ``averaged_escape_probability`` or ``joint_escape_probability``.
    """
    values = style.variable(study, one_of("escape probability", quantity, estimates.ESCAPES))
    floor = 0.7 / study.attrs["seeds"]
    ax = style.axes_or_new(ax)
    entries = []
    for cell, text, look in style.lines(ax, study, values, "epsilon", label=label):
        value, low, high = (study[quantity + end].isel(cell).sortby("epsilon") for end in ("", "_low", "_high"))
        found = (end.where(value > 0) for end in (value, low.clip(min=floor), high))
        entries.append((style.draw(ax, value.epsilon, found, look, False), text))
        if 0 < (count := int((value > 0).sum())) < value.size:
            last = (value.epsilon[count - 1 : count + 1], [value[count - 1], floor])
            ax.plot(*last, ":v", color=look["color"], fillstyle="none", markevery=[1], clip_on=False)
    ax.set(xscale="log", yscale="log", ylim=(floor, 1.2))
    style.readable_ticks(ax.xaxis)
    style.readable_ticks(ax.yaxis)
    return style.finish(ax, "ε", style.title(quantity), entries, beside=True)

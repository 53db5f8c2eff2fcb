"""Colours, labels and legends that the figures share."""

import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from gtdjax.core.checks import one_of

PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's colours, which stay distinct with colour blindness."""

DASHES = ("-", "-.", ":")
MARKERS = "osD^vP<X>"
MOST_LINES = 24
LARGEST_SHOWN = 1e100

PREDICTION = Line2D([], [], color="black", linestyle="--", linewidth=1)

NAMES = {
    "alpha": "α",
    "beta": "β",
    "eta": "η",
    "lam": "λ",
    "zeta": "ζ",
    "kappa": "κ",
    "epsilon": "ε",
    "stepsize_alpha": "α",
    "stepsize_beta": "β",
    "rmspbe": "RMSPBE",
    "rmsve": "RMSVE",
    "rmspbe_auc": "time-averaged RMSPBE",
    "rmsve_auc": "time-averaged RMSVE",
    "rmspbe_final": "final RMSPBE",
    "rmsve_final": "final RMSVE",
    "average_reward": "average reward",
    "average_reward_auc": "time-averaged reward",
    "average_reward_final": "final average reward",
    "distance": "distance to the optimum",
    "mean_squared_distance": "mean squared distance",
    "max_distance": "greatest distance",
    "gradient_norm": "‖∇η‖",
    "critic_error": "error of the critic",
    "tracking_error": "tracking error",
    "x_radius": "x-radius",
    "theta_radius": "θ-radius",
    "bias_norm": "‖bias‖",
    "mse": "mean squared error",
    "averaged_mse": "mean squared error of the average",
    "averaged_variance": "variance of the average",
    "escape_probability": "escape probability",
    "averaged_escape_probability": "escape probability of the average",
    "joint_escape_probability": "escape probability of (θ, x)",
    "average_rmsve": "RMSVE of the average",
    "average_rmspbe": "RMSPBE of the average",
}


def text(words: Any) -> str:
    """A user's words, which must not be typeset as mathematics."""
    return str(words).replace("$", r"\$")


def title(name: Any) -> str:
    return text(NAMES.get(name, name))


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(5.2, 3.6), layout="constrained")[1]
    return ax


def shown(values: Any) -> np.ndarray:
    """With gaps where the values are too large to draw."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) < LARGEST_SHOWN, values, np.nan)


def variable(dataset: xr.Dataset, name: str) -> xr.DataArray:
    return dataset[one_of("variable", name, map(str, dataset.data_vars))]


def draw(ax: Axes, x: Any, found: Any, look: dict[str, Any], log: bool) -> Line2D:
    value, low, high = (shown(each) for each in found)
    # A band that reaches zero would swamp a logarithmic axis.
    low = np.maximum(low, value / 10) if log else low
    ax.fill_between(x, low, high, color=look["color"], alpha=0.2, linewidth=0)
    return ax.plot(x, value, linewidth=1.4, markersize=4, **look)[0]


def lines(array: xr.DataArray, *along: Any) -> Iterator[tuple[dict[Any, int], str, dict[str, Any]]]:
    """The position, label and style of a line for each cell of the dimensions other than ``along``."""
    dims = [dim for dim in array.dims if dim not in along]
    cells = list(itertools.product(*(range(array.sizes[dim]) for dim in dims)))
    if len(cells) > MOST_LINES:
        raise ValueError(
            f"the axes {', '.join(map(str, dims))} give {len(cells)} lines; select at most {MOST_LINES} with .sel"
        )
    ordered = len(dims) == 1 and array[dims[0]].dtype.kind in "fi" and len(cells) > 2
    for number, cell in enumerate(cells):
        labels = ((dim, array[dim].values[index]) for dim, index in zip(dims, cell, strict=True))
        label = ", ".join(
            text(value) if isinstance(value, str) else f"{title(dim)} = {value:.3g}" for dim, value in labels
        )
        colour = (
            mpl.colormaps["viridis"](0.9 * number / (len(cells) - 1)) if ordered else PALETTE[number % len(PALETTE)]
        )
        dashes = "-" if ordered else DASHES[number // len(PALETTE) % len(DASHES)]
        yield (
            dict(zip(dims, cell, strict=True)),
            label,
            {"color": colour, "linestyle": dashes, "marker": MARKERS[number % len(MARKERS)]},
        )


def matching(other: Any, own: xr.DataArray) -> Any:
    """``other`` at the single values that have been selected from ``own``."""
    return other.sel({dim: own[dim].item() for dim in other.dims if dim in own.coords and not own[dim].ndim})


def finish(ax: Axes, x: str, y: str, entries: list[tuple[Any, str]], beside: bool = False) -> Axes:
    """Label the axes, and add ``entries`` to the legend."""
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    if (old := ax.get_legend()) is not None:
        entries = [*zip(old.legend_handles, (each.get_text() for each in old.get_texts()), strict=True), *entries]
    if labelled := {label: handle for handle, label in entries if label}:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside or len(labelled) > 6 else {}
        ax.legend(list(labelled.values()), list(labelled), frameon=False, fontsize="small", **place)
    return ax

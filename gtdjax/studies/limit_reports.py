"""The tables and the figure of a limit study."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gtdjax.analysis import plots, scoring, style
from gtdjax.studies.panels import Outputs, panels

TABLES = ("cells", "trends")
FIGURES = ("limits",)


def outputs(study: xr.Dataset, theory: Mapping[str, xr.Dataset]) -> Outputs:
    named = {name: own for (name,), own in scoring.leaves(study).items()} if "algorithm" in study.dims else {"": study}
    found: Outputs = {"cells": _stacked({name: _cells(own) for name, own in named.items()})}
    if not (trends := _stacked({name: _trends(own) for name, own in named.items()})).empty:
        found["trends"] = trends
    prediction = theory.get("moments")
    if prediction is not None and "bias" not in prediction:
        prediction = prediction.assign(bias=np.nan * prediction.theta_mean)
    return found | {"limits": _limits_figure(study, prediction, theory.get("stability"))}


def _stacked(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One table, in which each algorithm may have other axes."""
    if "" in tables:
        return tables[""]
    return pd.concat(
        {name: table.reset_index() for name, table in tables.items()}, names=["algorithm", None]
    ).droplevel(1)


def _cells(study: xr.Dataset) -> pd.DataFrame:
    if "bias_resolved" in study:
        # Below the noise only the upper bound tells anything.
        study = study.assign(bias_norm=study.bias_norm.where(study.bias_resolved | np.isinf(study.bias_norm)))
    columns = ["stepsize_beta", "bias_norm", "bias_norm_low", "bias_norm_high", "variance", "mse", "diverged", "mixed"]
    cells = study[[name for name in columns if name in study]].reset_coords(drop=True)
    if "stepsize_beta" in cells and "beta" not in cells.dims:
        cells = cells.rename(stepsize_beta="beta")
    cells = cells.drop_vars("stepsize_beta", errors="ignore")
    return (cells if cells.dims else cells.expand_dims(cell=[0])).to_dataframe()


def _trends(study: xr.Dataset) -> pd.DataFrame:
    rows: dict[str, np.ndarray] = {}
    for name in ("bias_norm_slope", "variance_slope", "mse_slope", "extrapolated_bias_norm"):
        if name in study and set(study[name].dims) <= {"stepsize"}:
            ends = study[[name, f"{name}_low", f"{name}_high"]].to_dataarray("end")
            if "stepsize" in ends.dims:
                rows |= {f"{name} in {each}": ends.sel(stepsize=each).values for each in ends.stepsize.values}
            else:
                rows[name] = ends.values
    return pd.DataFrame.from_dict(rows, "index", columns=["value", "low", "high"]).rename_axis("quantity")


def _short(label: object) -> str:
    return f"{label:g}" if isinstance(label, float) else style.text(label)


def _limits_figure(study: xr.Dataset, prediction: xr.Dataset | None, stability: xr.Dataset | None) -> Figure:
    dims = list(study.mixed.dims)
    drawings: list[Callable[[Axes], object]] = []
    x = next((dim for dim in dims if dim != "algorithm" and dim in study.stepsize_alpha.dims), None)
    others = [dim for dim in dims if dim != x]
    # Two axes fit in a figure. The others are shown at their first values.
    few = study.isel(dict.fromkeys(others[1:], 0))
    few = few.isel({dim: np.unique(np.linspace(0, few.sizes[dim] - 1, 5).round().astype(int)) for dim in others[:1]})
    if x is not None:
        drawings.append(lambda ax: plots.scaling(few, "bias_norm", prediction=prediction, x=str(x), ax=ax))
        drawings.append(lambda ax: plots.scaling(few, "variance", prediction=prediction, x=str(x), ax=ax))
    ray = few.isel(dict.fromkeys(others[:1], 0))
    ray = ray if x is None else ray.isel({x: np.unique(np.linspace(0, ray.sizes[x] - 1, 6).round().astype(int))})
    place = ", ".join(f"{style.title(dim)} = {_short(ray[dim].item())}" for dim in others)
    drawings.append(lambda ax: plots.escape(ray, ax=ax).set_title(place, fontsize="small"))
    rates = {name: study[f"stepsize_{name}"].variable for name in ("alpha", "beta") if f"stepsize_{name}" in study}
    plane = study.mse.isel(dict.fromkeys(others[1:], 0))
    if (
        len(rates) == plane.ndim == 2
        and "algorithm" not in plane.dims
        and min(plane.shape) > 1
        and {*rates["alpha"].dims, *rates["beta"].dims} == set(plane.dims)
    ):
        plane = xr.DataArray(plane.variable, name="mse").rename({dim: f"_{dim}" for dim in plane.dims})
        coords = {name: ([f"_{dim}" for dim in rate.dims], rate.values) for name, rate in rates.items()}
        drawings.append(lambda ax: plots.heat_map(plane.assign_coords(coords), stability=stability, ax=ax))
    figure, axes = panels(len(drawings))
    for draw, ax in zip(drawings, axes, strict=False):
        draw(ax)
    return figure

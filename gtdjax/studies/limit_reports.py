"""The tables and the figure of a limit study."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gtdjax.analysis import plots, scoring, style
from gtdjax.studies.panels import Outputs, panels

TABLES = ("cells", "trends")
FIGURES = ("limits",)
QUANTITIES = ("bias_norm", "variance")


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
    estimates = [name + end for name in ("bias_norm", "variance", "mse") for end in ("", "_low", "_high")]
    columns = ["stepsize_beta", *estimates, "diverged", "mixed"]
    cells = study[[name for name in columns if name in study]].reset_coords(drop=True)
    if "stepsize_beta" in cells and "beta" not in cells.dims:
        cells = cells.rename(stepsize_beta="beta")
    cells = cells.drop_vars("stepsize_beta", errors="ignore")
    return (cells if cells.dims else cells.expand_dims(cell=[0])).to_dataframe()


def _trends(study: xr.Dataset) -> pd.DataFrame:
    rows: dict[str, np.ndarray] = {}
    # Stepsizes that move together have one slope, which is not the sum of two.
    has_beta = "stepsize_beta" in study and bool(study.stepsize_beta.notnull().all())
    is_on_a_line = (
        has_beta
        and study.mixed.ndim == 1
        and all(np.ptp(study[f"stepsize_{name}"].values) for name in ("alpha", "beta"))
    )
    study = study if has_beta or "stepsize" not in study.dims else study.sel(stepsize=["alpha"])
    for name in ("bias_norm_slope", "variance_slope", "mse_slope", "extrapolated_bias_norm"):
        if name in study and set(study[name].dims) <= {"stepsize"}:
            ends = study[[name, f"{name}_low", f"{name}_high"]].to_dataarray("end")
            if "stepsize" in ends.dims:
                other = {"alpha": ", as beta follows", "beta": ", as alpha follows"} if is_on_a_line else {}
                rows |= {
                    f"{name} in {each}{other.get(each, '')}": ends.sel(stepsize=each).values
                    for each in ends.stepsize.values
                }
            else:
                rows[name] = ends.values
    return pd.DataFrame.from_dict(rows, "index", columns=["value", "low", "high"]).rename_axis("quantity")


def _short(label: object) -> str:
    return f"{label:g}" if isinstance(label, float) else style.text(label)


def _spread(size: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, most).round().astype(int))


def _place(study: xr.Dataset, dims: Iterable[Hashable]) -> str:
    return ", ".join(f"{style.title(dim)} = {_short(study[dim].item())}" for dim in dims)


def _scaling(
    study: xr.Dataset, name: str, prediction: xr.Dataset | None, x: str, fixed: list[Hashable], ax: Axes
) -> None:
    plots.scaling(study, name, prediction=prediction, x=x, ax=ax).set_title(_place(study, fixed), fontsize="small")


def _escape(study: xr.Dataset, x: Hashable, ax: Axes) -> None:
    """Of one algorithm, along ``x``, at the first values of its other axes."""
    ((name,), own), *_ = scoring.leaves(study).items()
    fixed = [dim for dim in own.mixed.dims if dim != x]
    ray = own.isel(dict.fromkeys(fixed, 0))
    ray = ray.isel({x: _spread(ray.sizes[x], 12)}) if x in ray.dims else ray
    title = ", ".join(filter(None, (style.text(name), _place(ray, fixed))))
    plots.escape(ray, ax=ax).set_title(title, fontsize="small")


def _limits_figure(study: xr.Dataset, prediction: xr.Dataset | None, stability: xr.Dataset | None) -> Figure:
    dims = list(study.mixed.dims)
    drawings: list[Callable[[Axes], object]] = []
    x = next((dim for dim in dims if dim != "algorithm" and dim in study.stepsize_alpha.dims), None)
    others = [dim for dim in dims if dim != x]
    # Two axes fit in a figure. The others are shown at their first values.
    few = study.isel(dict.fromkeys(others[1:], 0))
    few = few.isel({dim: _spread(few.sizes[dim], 8 if dim == "algorithm" else 5) for dim in others[:1]})
    if x is not None:
        drawings += [functools.partial(_scaling, few, name, prediction, str(x), others[1:]) for name in QUANTITIES]
    names = study.algorithm.values.tolist() if "algorithm" in dims else [None]
    drawings += [functools.partial(_escape, study if name is None else study.sel(algorithm=name), x) for name in names]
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
    figure, axes = panels(len(drawings), (5.6, 3.5), 2)
    for draw, ax in zip(drawings, axes, strict=False):
        draw(ax)
    return figure

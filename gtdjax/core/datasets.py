"""The layout of a result Dataset."""

import json
from collections.abc import Mapping
from typing import Any

import xarray as xr

from gtdjax.core.checks import one_of

Sizes = dict[str, dict[str, int]]
"""For each value of one run, the size of each of its dimensions."""


def filled(frame: xr.Dataset, run_dims: Any, sizes: Sizes, arrays: Mapping[str, Any]) -> xr.Dataset:
    """``frame``, which holds the labels, with the runs' values. ``diverged`` is derived unless it is given."""
    data = {name: xr.Variable((*run_dims, *own), arrays[name]) for name, own in sizes.items()}
    diverged_at = data.pop("diverged_at")
    diverged = xr.Variable(diverged_at.dims, arrays["diverged"]) if "diverged" in arrays else diverged_at >= 0
    data |= {"diverged": diverged, "diverged_at": diverged_at}
    return xr.Dataset(data | {str(name): frame.variables[name] for name in frame.data_vars}, frame.coords, frame.attrs)


def one_algorithm(result: xr.Dataset, name: str) -> xr.Dataset:
    """One algorithm's part of a result, without the axes that only the others have."""
    if "algorithm" not in result.dims:
        raise ValueError("this result holds one algorithm, which has no name")
    own = result.sel(algorithm=one_of("algorithm", name, result.algorithm.values.tolist()))
    axes = json.loads(result.attrs.get("axes", "{}"))
    foreign = {dim for dims in axes.values() for dim in dims} - set(axes.get(name, ()))
    return own.isel(dict.fromkeys(foreign, 0), missing_dims="ignore").drop_vars(foreign, errors="ignore")

"""The layout of a result Dataset."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import xarray as xr

from gtdjax.core.checks import one_of

Name = TypeVar("Name", bound=str | None)

Sizes = dict[str, dict[str, int]]
"""For each value of one run, the size of each of its dimensions."""


def filled(frame: xr.Dataset, run_dims: Iterable[str], sizes: Sizes, arrays: Mapping[str, object]) -> xr.Dataset:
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


def across_algorithms(values: Mapping[Name, Mapping[str, xr.DataArray]]) -> dict[str, xr.Variable]:
    """Each value, with an ``algorithm`` dimension if the algorithms differ in it. NaN marks one that lacks it."""
    joined = {}
    for key in dict.fromkeys(key for own in values.values() for key in own):
        each = [own[key].variable if key in own else xr.Variable((), np.nan) for own in values.values()]
        sizes = {dim: size for value in each for dim, size in value.sizes.items()}
        alike = all(value.equals(each[0]) for value in each[1:])
        joined[key] = each[0] if alike else xr.Variable.concat([value.set_dims(sizes) for value in each], "algorithm")
    return joined


def joined(results: Mapping[str, xr.Dataset], axes: Mapping[str, Sequence[str]]) -> xr.Dataset:
    """Each algorithm's Dataset along ``algorithm``. One that lacks an axis is repeated along it."""
    aligned = dict(zip(results, xr.align(*results.values(), join="outer"), strict=True))
    variables = across_algorithms({name: {str(key): own[key] for key in own} for name, own in aligned.items()})
    with_algorithm = {
        key: value.set_dims({"algorithm": len(results), **value.sizes}) for key, value in variables.items()
    }
    labels = {dim: own[dim].variable for own in aligned.values() for dim in own.indexes}
    derived = {name: {str(key): own[key] for key in own.coords if key not in labels} for name, own in aligned.items()}
    coords = {"algorithm": list(results), **labels, **across_algorithms(derived)}
    return xr.Dataset(with_algorithm, coords, {"axes": json.dumps(axes)})

"""A limit study's estimates and intervals, from each run's own values."""

import numpy as np
import xarray as xr

from gtdjax.analysis import intervals, norms
from gtdjax.analysis.intervals import Interval
from gtdjax.analysis.long_run import Support

QUANTILES = (0.1, 0.5, 0.9)

ESCAPES = {
    "escape_probability": "run_max_distance",
    "averaged_escape_probability": "run_max_average_distance",
    "joint_escape_probability": "run_max_joint_distance",
}


def trace(matrices: xr.DataArray) -> xr.DataArray:
    diagonal = xr.DataArray(np.arange(matrices.sizes["feature"]), dims="diagonal")
    return matrices.isel(feature=diagonal, feature2=diagonal).sum("diagonal", skipna=False)


def moments(
    runs: xr.Dataset, within: xr.DataArray, support: xr.DataArray, confidence: float
) -> dict[str, xr.DataArray]:
    """``within`` is each run's covariance. ``support`` is each cell's ``Support``."""
    # Aligning labels would take longer than the arithmetic.
    runs = runs.drop_vars(runs.coords)
    within, support = (each.drop_vars(each.coords) for each in (within, support))
    errors = runs.run_error
    count = runs.sizes["seed"]
    with np.errstate(all="ignore"):
        centred = (errors - errors.mean("seed", skipna=False)).where(np.isfinite(errors).all("seed"), np.inf)
        between = centred * centred.rename(feature="feature2") * count / (count - 1)
        squares = {
            "variance": runs.run_variance + trace(between),
            "mse": runs.run_squared_distance,
            "averaged_variance": trace(between),
            "averaged_mse": (errors**2).sum("feature", skipna=False),
        }
        products = {"covariance": within + between, "averaged_covariance": between}
    together = intervals.of_squares(xr.Dataset(squares).to_dataarray("square"), confidence).only_where(
        support >= Support.SQUARES, 0
    )
    found = {name: Interval(*(end.sel(square=name, drop=True) for end in together)) for name in squares}
    for name, each in products.items():
        is_bounded = xr.ufuncs.isfinite(found[name.replace("covariance", "variance")].high)
        found[name] = _of_covariance(each, confidence, is_bounded)
    has_third = support >= Support.MEANS
    found["bias"] = intervals.of_mean(errors, confidence).only_where(has_third, -np.inf)
    found["bias_norm"] = norms.of_norm(errors, confidence).only_where(has_third, 0)
    named = {key: end for name, interval in found.items() for key, end in interval.named(name).items()}
    return {name: values.where(support >= Support.VALUES, np.inf) for name, values in named.items()}


def _of_covariance(products: xr.DataArray, confidence: float, is_bounded: xr.DataArray) -> Interval:
    is_diagonal = xr.DataArray(np.eye(products.sizes["feature"], dtype=bool), dims=("feature", "feature2"))
    off, on = intervals.of_mean(products, confidence), intervals.of_squares(abs(products), confidence)
    found = Interval(*(square.where(is_diagonal, product) for square, product in zip(on, off, strict=True)))
    return found.only_where(is_bounded, xr.where(is_diagonal, 0, -np.inf))


def tails(runs: xr.Dataset, epsilon: np.ndarray, confidence: float) -> dict[str, xr.DataArray]:
    """The escape probabilities and the quantiles, which need no moment to be finite."""
    radii = xr.DataArray(epsilon, coords={"epsilon": epsilon})
    levels = xr.DataArray(list(QUANTILES), coords={"quantile": list(QUANTILES)})
    found: dict[str, xr.DataArray] = {}
    for name, largest in ESCAPES.items():
        if largest in runs:
            found |= intervals.of_share(~(runs[largest] <= radii), confidence).named(name)
    averaged = (runs.run_error**2).sum("feature", skipna=False) ** 0.5
    for name, lengths in (("error_quantile", runs.run_last_distance), ("averaged_error_quantile", averaged)):
        found |= intervals.of_quantiles(lengths, levels, confidence).named(name)
    return found

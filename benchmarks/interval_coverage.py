"""How often each interval of a limit study holds the exact value.

python benchmarks/interval_coverage.py [studies] [seeds]

The runs are synthetic, with known laws, and go through the study's own estimators. With "real" in place of the
numbers, the runs are simulated on two states and compared with their exact moments.
"""

import sys

import numpy as np
import pandas as pd
import xarray as xr

import gtdjax as gj
from gtdjax.analysis import estimates, intervals

ALPHAS = np.array([1.0, 2.0, 4.0])
EPSILON = np.array([1.0])
WITHIN = 20
"""How many times the spread of a run's iterates exceeds that of its average, and how many of them are independent."""


def synthetic_runs(size, bias, seeds, studies, rng):
    """Gaussian iterates whose variances fall as 1/j along the features. Cells share half of their noise.

    The bias is ``bias`` standard errors of the mean in the first cell, and grows like α, as the variance does.
    """
    variances = ALPHAS[:, None] / np.arange(1, size + 1)
    mean = bias * ALPHAS[:, None] * np.sqrt(variances[0].sum() / seeds / size) * np.ones(size)
    shape = (studies, len(ALPHAS), seeds, size)
    noise = (rng.normal(size=shape) + rng.normal(size=(studies, 1, seeds, size))) / np.sqrt(2)
    errors = mean[:, None] + np.sqrt(variances)[:, None] * noise
    iterates = rng.normal(size=(*shape, WITHIN)) * np.sqrt(WITHIN * variances)[:, None, :, None]
    within = iterates @ iterates.swapaxes(-1, -2) / WITHIN
    spread = np.trace(within, axis1=-2, axis2=-1)
    distances = np.linalg.norm(errors[..., None] + iterates, axis=-2)
    dims = ("study", "alpha", "seed", "feature")
    runs = xr.Dataset(
        {
            "run_error": (dims, errors),
            "run_theta_mean": (dims, errors),
            "run_variance": (dims[:3], spread),
            "run_squared_distance": (dims[:3], spread + np.sum(errors**2, -1)),
            "run_last_distance": (dims[:3], distances[..., -1]),
            "run_max_distance": (dims[:3], distances.max(-1) / np.sqrt(5 * WITHIN * variances[1].sum())),
            "stepsize_alpha": ("alpha", ALPHAS),
            "mixed": (dims[:2], np.ones(shape[:2], bool)),
        }
    )
    return runs, xr.DataArray(within, dims=(*dims, "feature2")), mean, variances


def exact_values(mean, variances):
    bias = xr.DataArray(mean, dims=("alpha", "feature"))
    averaged = xr.DataArray([np.diag(row) for row in variances], dims=("alpha", "feature", "feature2"))
    exact = {"bias": bias, "bias_norm": np.sqrt((bias**2).sum("feature"))}
    for prefix, covariance in (("", (1 + WITHIN) * averaged), ("averaged_", averaged)):
        exact[f"{prefix}covariance"] = covariance
        exact[f"{prefix}variance"] = estimates.trace(covariance)
        exact[f"{prefix}mse"] = estimates.trace(covariance) + exact["bias_norm"] ** 2
    for name in ("bias_norm", "variance", "mse", "averaged_variance", "averaged_mse"):
        exact[f"{name}_slope"] = np.polyfit(np.log(ALPHAS), np.log(exact[name]), 1)[0] if exact[name].all() else np.nan
    return exact | dict.fromkeys(("extrapolated_theta", "extrapolated_bias", "extrapolated_bias_norm"), 0.0)


def pooled_values(runs):
    """Probabilities and quantiles have no closed form, so they come from all the studies' runs together."""
    pooled = runs.stack(run=("study", "seed"), create_index=False).rename(run="seed")
    found = estimates.tails(pooled, EPSILON, 0.95)
    return {name: found[name] for name in ("escape_probability", "error_quantile", "averaged_error_quantile")}


def covered(study, exact):
    """The share of the intervals that hold their value. Giving none is not a miss."""
    shares = {}
    for name, value in exact.items():
        low, high = study[f"{name}_low"], study[f"{name}_high"]
        shares[name] = float((((low <= value) & (value <= high)) | low.isnull()).mean())
    return shares


def synthetic_coverage(size, bias, seeds, studies):
    rng = np.random.default_rng([size, bias])
    batches = []
    for _ in range(max(1, studies // 100)):
        runs, within, mean, variances = synthetic_runs(size, bias, seeds, min(studies, 100), rng)
        moments = estimates.moments(runs, within, xr.DataArray(estimates.Support.SQUARES.value), 0.95)
        batches.append(runs.assign(moments | estimates.tails(runs, EPSILON, 0.95)))
    study = xr.concat(batches, "study", data_vars="minimal")
    study = study.assign(gj.limits.scaling(study)).assign(gj.limits.extrapolate(study))
    runs = study[[name for name in study if name.startswith("run_")]]
    return covered(study, exact_values(mean, variances) | pooled_values(runs))


def real_coverage(studies=400, seeds=32):
    """GTDb on two states, up to the edge of stability at α = 0.115."""
    problem = gj.problems.two_state()
    algorithm = gj.GTDb(gj.axis("alpha", [0.01, 0.035, 0.055, 0.1]), eta=4)
    exact = gj.theory.stationary_moments(problem, algorithm).squeeze()
    values = {"bias_norm": abs(exact.bias), "variance": exact.theta_cov, "mse": exact.theta_cov + exact.bias**2}
    found = [
        gj.limits.study(problem, algorithm, burn_in=400, horizon=200, epsilon=1, seeds=range(first, first + seeds))
        for first in range(0, studies * seeds, seeds)
    ]
    study = xr.concat(
        [each[[f"{name}_{end}" for name in values for end in ("low", "high")]] for each in found], "study"
    )
    return {
        f"α = {alpha}": covered(study.sel(alpha=alpha), xr.Dataset(values).sel(alpha=alpha))
        for alpha in study.alpha.values
    }


def main(studies=1000, seeds=32):
    if studies == "real":
        columns = real_coverage()
    else:
        intervals.require_seeds(int(seeds))
        cases = [(size, bias) for size in (1, 8, 32) for bias in (0, 3, 10)]
        columns = {f"{size}, {bias}": synthetic_coverage(size, bias, int(seeds), int(studies)) for size, bias in cases}
    table = pd.DataFrame(columns)
    print(f"| interval | {' | '.join(table.columns)} |\n{'|---' * (1 + len(table.columns))}|")
    for name, row in table.iterrows():
        print(f"| `{name}` | {' | '.join(f'{100 * share:.1f}' for share in row)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

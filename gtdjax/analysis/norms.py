"""The length of a mean of vectors. Noise lengthens a sample mean, since E‖mean‖² = ‖μ‖² + tr Σ/n."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from gtdjax.analysis.intervals import Interval, require_seeds, student

HALVINGS = 60

DOUBT = 9
"""Within three times the noise, a mean's direction is not to be trusted."""


def unbiased_square(samples: np.ndarray) -> np.ndarray:
    """‖μ‖² without bias, from samples (…, seed, feature). It may be negative."""
    return np.sum(samples.mean(-2) ** 2, -1) - np.sum(samples.var(-2, ddof=1), -1) / samples.shape[-2]


def of_norm(samples: xr.DataArray, confidence: float) -> Interval:
    """‖μ‖, corrected for noise. Where it is below the noise, ``low`` is 0 and ``high`` is an upper bound."""
    require_seeds(samples.sizes["seed"])
    with np.errstate(all="ignore"):
        ends = xr.apply_ufunc(
            _interval,
            samples,
            kwargs={"confidence": confidence},
            input_core_dims=[["seed", "feature"]],
            output_core_dims=[[]] * 3,
        )
    is_lost = xr.ufuncs.isinf(samples).any(["seed", "feature"])
    return Interval(*(end.where(~is_lost, np.inf) for end in ends))


def _interval(samples: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All the lengths at which the sample mean's own length, which is nearly normal, would not be surprising."""
    count = samples.shape[-2]
    mean = samples.mean(-2)
    # The covariance of the mean is gapsᵀ·gaps.
    gaps = (samples - mean[..., None, :]) / np.sqrt(count * (count - 1))
    noise = np.sum(gaps**2, (-2, -1))
    transposed = gaps.swapaxes(-2, -1)
    gram = transposed @ gaps if gaps.shape[-1] <= count else gaps @ transposed
    noise_squared = (np.sum(gram**2, (-2, -1)) - noise**2 / (count - 1)) * (count - 1) / (count - 2)
    noise_squared = np.clip(noise_squared, noise**2 / gaps.shape[-1], noise**2)
    observed = np.linalg.norm(mean, axis=-1)
    square = unbiased_square(samples)
    along = np.sum((gaps @ mean[..., None]) ** 2, (-2, -1))
    # The variance in the direction of μ, by the sample mean's direction with or without its own noise.
    plain = np.where(observed > 0, along / observed**2, noise)
    radial = np.clip(np.where(square > 0, (along - noise_squared) / square, 0), plain, np.sqrt(noise_squared))
    radial = np.maximum(radial, plain)
    # If μ is longer than it looks, noise has cancelled some of it, and most likely where the noise is large.
    doubt = np.minimum(1, DOUBT * noise / observed**2)
    # The largest variance lies between noise_squared / noise and √noise_squared.
    large = noise_squared**0.75 / np.sqrt(noise)
    radials = {1: radial, -1: np.fmax(radial, radial + doubt * (large - radial))}
    reach = student(count - 1, confidence)

    def expected(length: np.ndarray, side: int) -> np.ndarray:
        total = length**2 + noise
        variance = np.where(total > 0, (length**2 * radials.get(side, 0) + noise_squared / 2) / total, 0)
        return np.sqrt(np.maximum(total - variance, 0)) + side * reach * np.sqrt(variance)

    most = observed + (2 + 2 * reach) * np.sqrt(noise)
    low = _crossing(lambda length: expected(length, 1) < observed, most)
    # A mean that is unusually short does not tighten the bound.
    typical = np.maximum(observed, expected(0 * observed, 0))
    high = _crossing(lambda length: expected(length, -1) <= typical, most)
    value = np.sqrt(np.maximum(square, 0))
    return value, np.minimum(low, value), np.maximum(high, value)


def _crossing(is_short: Callable[[np.ndarray], np.ndarray], high: np.ndarray) -> np.ndarray:
    low = 0 * high
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        short = is_short(middle)
        low = np.where(short, middle, low)
        high = np.where(short, high, middle)
    return low

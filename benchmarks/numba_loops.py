"""The compiled baselines: one scalar loop for each run, with the runs spread over all cores."""

import numba
import numpy as np
from workloads import GAMMA, LAM, RADIUS


@numba.njit(parallel=True, fastmath=True)
def gtdb(cdf, ratios, rewards, phi, alphas, betas, seeds, steps):
    """Constrained GTDb(0.5). It records nothing but the last θ."""
    pairs, d = len(alphas), phi.shape[1]
    out = np.zeros((seeds * pairs, d))
    for run in numba.prange(seeds * pairs):
        np.random.seed(run // pairs)
        alpha, beta = alphas[run % pairs], betas[run % pairs]
        s, e, theta, x = 0, phi[0].copy(), np.zeros(d), np.zeros(d)
        for _ in range(steps):
            u, s2 = np.random.random(), 0
            while s2 < cdf.shape[1] and cdf[s, s2] < u:
                s2 += 1
            rho, delta, ex, fx = ratios[s, s2], rewards[s, s2], 0.0, 0.0
            for i in range(d):
                delta += (GAMMA * phi[s2, i] - phi[s, i]) * theta[i]
                ex += e[i] * x[i]
                fx += phi[s, i] * x[i]
            delta *= rho
            correction, theta2, x2 = rho * (1 - LAM) * GAMMA * ex, 0.0, 0.0
            for i in range(d):
                theta[i] += alpha * (e[i] * delta - correction * phi[s2, i])
                x[i] += beta * (e[i] * delta - fx * phi[s, i])
                theta2 += theta[i] ** 2
                x2 += x[i] ** 2
                e[i] = LAM * GAMMA * rho * e[i] + phi[s2, i]
            if theta2 > RADIUS**2:
                theta *= RADIUS / np.sqrt(theta2)
            if x2 > RADIUS**2:
                x *= RADIUS / np.sqrt(x2)
            s = s2
        out[run] = theta
    return out

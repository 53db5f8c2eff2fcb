"""Constrained GTDb(0.5) as a hand-written numba-cuda kernel: a run to a thread, with its vectors in registers."""

import math

import numpy as np
from numba import cuda, float64, uint64
from workloads import GAMMA, LAM, RADIUS

THREADS = 128


def kernel_for(d):
    """d is a constant, so that the loops over the features unroll."""

    @cuda.jit(fastmath=True)
    def gtdb(cdf, ratios, rewards, phi, alphas, betas, steps, out):
        run = cuda.grid(1)
        if run >= out.shape[0]:
            return
        alpha = alphas[run % len(alphas)]
        beta = betas[run % len(alphas)]
        bits = uint64(run // len(alphas) + 1) * uint64(0x9E3779B97F4A7C15)
        theta = cuda.local.array(d, float64)
        x = cuda.local.array(d, float64)
        e = cuda.local.array(d, float64)
        for i in range(d):
            theta[i], x[i], e[i] = 0.0, 0.0, phi[0, i]
        s = 0
        for _ in range(steps):
            # Marsaglia's xorshift, which is cheaper than gtdjax's Philox.
            bits ^= bits << uint64(13)
            bits ^= bits >> uint64(7)
            bits ^= bits << uint64(17)
            u = (bits >> uint64(11)) * 2.0**-53
            s2 = 0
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
                theta[i] += alpha * delta * e[i] - alpha * correction * phi[s2, i]
                x[i] += beta * delta * e[i] - beta * fx * phi[s, i]
                theta2 += theta[i] * theta[i]
                x2 += x[i] * x[i]
                e[i] = LAM * GAMMA * rho * e[i] + phi[s2, i]
            if theta2 > RADIUS**2:
                for i in range(d):
                    theta[i] *= RADIUS / math.sqrt(theta2)
            if x2 > RADIUS**2:
                for i in range(d):
                    x[i] *= RADIUS / math.sqrt(x2)
            s = s2
        for i in range(d):
            out[run, i] = theta[i]

    return gtdb


def hand_written(chains, alphas, betas, seeds, steps):
    """A function that runs the kernel, and returns the last θ of each run."""
    d = chains.phi.shape[1]
    kernel = kernel_for(d)
    inputs = [cuda.to_device(table) for table in (*chains.tables(), alphas, betas)]
    out = cuda.device_array((seeds * len(alphas), d), np.float64)

    def call():
        kernel[math.ceil(len(out) / THREADS), THREADS](*inputs, steps, out)
        return out.copy_to_host()

    return call

"""Constrained GTDb(0.5) as plain vmap and scan: the JAX baseline."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import GAMMA, LAM, RADIUS


def plain_sweep(tables, alphas, betas, seeds, steps):
    """vmap(vmap(scan)), as a JAX user first writes it."""
    cdf, ratios, rewards, phi = tables

    def project(v):
        return v * jnp.minimum(1, RADIUS / jnp.linalg.norm(v))

    def run(key, alpha, beta):
        def step(carry, u):
            s, e, theta, x = carry
            s2 = jnp.sum(cdf[s] < u)
            rho = ratios[s, s2]
            delta = rho * (rewards[s, s2] + (GAMMA * phi[s2] - phi[s]) @ theta)
            theta = project(theta + alpha * (e * delta - rho * (1 - LAM) * GAMMA * phi[s2] * (e @ x)))
            x = project(x + beta * (e * delta - phi[s] * (phi[s] @ x)))
            return (s2, LAM * GAMMA * rho * e + phi[s2], theta, x), None

        start = (jnp.zeros((), int), phi[0], 0 * phi[0], 0 * phi[0])
        return lax.scan(step, start, jax.random.uniform(key, (steps,)))[0][2]

    keys = jax.random.split(jax.random.key(0), seeds)
    return jax.vmap(jax.vmap(run, (None, 0, 0)), (0, None, None))(keys, alphas, betas)


def plain_jax(chains, alphas, betas, seeds, steps, dtype="float64"):
    """A function that runs ``plain_sweep``."""
    with jax.enable_x64(dtype == "float64"):
        tables, alphas, betas = jax.tree.map(jnp.asarray, (chains.tables(), alphas, betas))
    sweep = jax.jit(lambda alphas, betas: plain_sweep(tables, alphas, betas, seeds, steps))

    def call():
        with jax.enable_x64(dtype == "float64"):
            return np.asarray(sweep(alphas, betas))

    return call

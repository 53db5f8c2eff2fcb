"""Products of a matrix with the vector of each lane. On a CPU, long ones go by blocks that fit the registers."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gtdjax.rules import hints
from gtdjax.rules.lanes import SHORT_SUM, dot, total

BLOCK = SHORT_SUM


def transform(matrix: Array, vector: Array) -> Array:
    """matrixᵀ·vector in each lane."""
    if len(vector) <= BLOCK:
        return total(matrix * vector[:, None])
    if not hints.active():
        return jnp.einsum("ij...,i...->j...", matrix, vector)
    return _add_blocks(jnp.zeros_like(matrix[0]), _padded(matrix), _padded(vector), 0)


def triangular_squared_norm(matrix: Array, offset: Array, vector: Array) -> Array:
    """‖matrixᵀ·vector + offset‖² in each lane, where matrix[i, j] = 0 for i < j."""
    if len(vector) <= BLOCK or not hints.active():
        residual = hints.once(transform(matrix, vector) + offset)
        return dot(residual, residual)
    matrix, offset, vector = _padded(_padded(matrix), 1), _padded(offset), _padded(vector)

    def add_squares(index: Array, squared: Array) -> Array:
        residual = _add_blocks(_block(offset, index), _block(matrix, index, 1), vector, index)
        return squared + dot(residual, residual)

    return lax.fori_loop(0, len(offset) // BLOCK, add_squares, jnp.zeros_like(matrix[0, 0] * vector[0] + offset[0]))


def _add_blocks(start: Array, matrix: Array, vector: Array, first: Any) -> Array:
    def add(index: Array, partial: Array) -> Array:
        return partial + transform(_block(matrix, index), _block(vector, index))

    return lax.fori_loop(first, len(vector) // BLOCK, add, start + jnp.zeros_like(matrix[0] * vector[0]))


def _block(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(array, index * BLOCK, BLOCK, axis, allow_negative_indices=False)


def _padded(array: Array, axis: int = 0) -> Array:
    return jnp.pad(array, [(0, -length % BLOCK if at == axis else 0) for at, length in enumerate(array.shape)])

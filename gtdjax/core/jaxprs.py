"""What a JAX function computes, read from its jaxpr."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, those of nested loops, branches and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _nested(tuple(equation.params.values())):
            yield from equations(inner)


def inputs_read(function: Callable[..., Any], tree: Any) -> list[bool]:
    """For each leaf of ``tree``, whether ``function(tree)`` reads it."""
    jaxpr = jax.make_jaxpr(function)(tree).jaxpr
    read = {id(atom) for equation in jaxpr.eqns for atom in equation.invars} | set(map(id, jaxpr.outvars))
    return [id(variable) in read for variable in jaxpr.invars]


def digest(jaxpr: Any) -> str:
    """A hash of the operations and constants, which ignores the names of functions and variables."""
    return hashlib.sha256(repr(list(_tokens(jaxpr))).encode()).hexdigest()


def _nested(value: Any) -> Iterator[Any]:
    if hasattr(value, "eqns"):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _nested(item)


def _tokens(closed: Any) -> Iterator[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, Any] = dict(zip(jaxpr.constvars, map(_hash, getattr(closed, "consts", ())), strict=False))
    numbers |= {variable: position for position, variable in enumerate(jaxpr.invars)}

    def name(atom: Any) -> Any:
        return _hash(atom.val) if isinstance(atom, core.Literal) else numbers.setdefault(atom, len(numbers))

    for equation in jaxpr.eqns:
        yield equation.primitive.name, [name(atom) for atom in (*equation.invars, *equation.outvars)]
        for key, value in sorted(equation.params.items()):
            if inner := list(_nested(value)):
                yield [list(_tokens(each)) for each in inner]
            elif key != "name" and all(isinstance(x, int | float | str | np.dtype) for x in jax.tree.leaves(value)):
                yield key, value
    yield [name(atom) for atom in jaxpr.outvars]


def _hash(constant: Any) -> str:
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()

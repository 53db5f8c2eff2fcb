"""Users' own functions of one run, as parts of an algorithm."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from gtdjax.core import jaxprs
from gtdjax.core.checks import number
from gtdjax.core.parts import Part, describe, static
from gtdjax.core.sweeps import Sweep, select
from gtdjax.rules.lanes import per_run, unbatched

FACTORISATIONS = frozenset(
    ("cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "schur", "svd", "triangular_solve")
)


@dataclasses.dataclass(frozen=True)
class Code:
    """A function, compared by what it computes.

    JAX compares functions by identity, and would reuse compiled code after a global in one had changed.
    """

    function: Callable[..., Any] = dataclasses.field(compare=False)
    fingerprint: str
    factorises: bool = False


class Function(Part):
    """A user's function. The numbers among the keywords of a ``functools.partial`` are hyperparameters."""

    code: Code = static()
    keywords: dict[str, Any]

    @classmethod
    def of(cls, name: str, function: Any) -> "Function":
        if isinstance(function, Function):
            return function
        if not callable(function):
            raise ValueError(f"{name} must be a function; got {repr(function)[:80]}")
        keywords = {}
        if isinstance(function, functools.partial):
            for key, value in function.keywords.items():
                if isinstance(value, float | xr.DataArray | jax.core.Tracer):
                    keywords[key] = number(key, value, -np.inf, np.inf, "[]")
            fixed = {key: value for key, value in function.keywords.items() if key not in keywords}
            function = functools.partial(function.func, *function.args, **fixed)
        return cls(Code(function, str(id(function))), keywords)

    def __call__(self, *arguments: Any) -> Any:
        return self.code.function(*arguments, **self.keywords)

    def in_lanes(self, depth: int, *arguments: Any) -> Any:
        return self.mapped(Function.__call__, depth, *arguments)

    def mapped(self, use: Callable[..., Any], depth: int, *arguments: Any, shared: Any = False) -> Any:
        """``use(self, *arguments)`` in each lane."""
        return per_run(
            unbatched(use) if self.code.factorises and depth else use, depth, self, *arguments, shared=shared
        )

    def gradient(self, point: Array) -> Array:
        """The gradient of a function of one vector, in each lane."""

        def one_run(function: Function, point: Array) -> Array:
            gradient = jax.grad(function)(point)
            # Autodiff gives 0/0 at the origin for smooth functions written with a norm.
            return jnp.where((point == 0) & jnp.isnan(gradient), 0, gradient)

        return self.mapped(one_run, point.ndim - 1, point)

    def first_cell(self) -> "Function":
        return select(self, dict.fromkeys(Sweep.of(self).dims, 0))

    def checked(
        self, name: str, shape: tuple[int, ...] | None, *examples: Any, call: Callable[..., Any] | None = None
    ) -> "Function":
        """Trace the function on one run's ``examples``, refuse a result not of ``shape``, and fingerprint it."""
        try:
            with jax.enable_x64():
                # A fresh lambda escapes JAX's cache of traces.
                trace = jax.make_jaxpr(lambda *given: (call or Function.__call__)(*given), return_shape=True)
                jaxpr, result = trace(self.first_cell(), *examples)
        except Exception as error:
            shapes = ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(examples))
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"{name} must be a JAX function of arguments with shapes {shapes}: {cause}") from error
        if shape is not None and getattr(result, "shape", None) != shape:
            wanted = f"an array of shape {shape}" if shape else "one number"
            raise ValueError(f"{name} must return {wanted}, but its shape is {jax.tree.map(np.shape, result)}")
        factorises = any(equation.primitive.name in FACTORISATIONS for equation in jaxprs.equations(jaxpr))
        return self._with(code=Code(self.code.function, jaxprs.digest(jaxpr), factorises))

    def __repr__(self) -> str:
        function = getattr(self.code.function, "func", self.code.function)
        keywords = ", ".join(f"{key}={describe(value)}" for key, value in self.keywords.items())
        return getattr(function, "__name__", type(function).__name__) + (f"({keywords})" if keywords else "")

"""What makes XLA compile a block of steps into one fast CPU kernel.

None of this is documented by XLA, and none of it changes what is computed. It is used on CPUs only.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from gtdjax.core import jaxprs
from gtdjax.rules import hints

# xla_cpu_copy_insertion_use_region_analysis is tempting, but makes JAX 0.10 read a loop's counter too late.
OPTIONS = {
    # Library calls in a loop keep it from becoming one kernel.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,
    # The pass splits a test over the lanes into several slow loops.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}

# Forcing any other operation into a kernel can abort the process, so an unknown one forgoes the speed-up.
FUSABLE = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type broadcast_in_dim cbrt
    ceil clamp closed_call concatenate cond convert_element_type copy cos cosh custom_jvp_call custom_linear_solve
    custom_vjp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor
    gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul ne neg not one_minus_square
    optimization_barrier or pad pow reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev
    round rsqrt scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt
    square squeeze stack stop_gradient sub tan tanh transpose unstack while xla_metadata_value xor
    """.split()  # noqa: SIM905
)


@functools.cache
def compiler_options() -> dict[str, Any]:
    """Those of ``OPTIONS`` that this version of XLA knows."""

    def accepted(options: dict[str, Any]) -> bool:
        try:
            jax.jit(lambda: None, compiler_options=options).lower().compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return OPTIONS if accepted(OPTIONS) else {name: value for name, value in OPTIONS.items() if accepted({name: value})}


def barrier(tree: Any) -> Any:
    """Keep the compiler from fusing the computation of these arrays into their uses."""
    # JAX 0.10 drops a barrier unless it is in a call that is not inlined.
    return set_xla_metadata(_opaque(tree), inlineable="false") if jax.tree.leaves(tree) else tree


@jax.jit
def _opaque(tree: Any) -> Any:
    return lax.optimization_barrier(tree)


def one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` with its hints followed, compiled as a single kernel if all its operations allow that."""

    def call(*arguments: Any) -> Any:
        with hints.followed(barrier):
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)

        def steps(constants: list[Any], inputs: list[Any]) -> tuple[list[Any], jax.Array]:
            return jax.core.eval_jaxpr(traced.jaxpr, constants, *inputs), _touch([*constants, *inputs])

        # JAX 0.10 aborts on a kernel with an unused parameter. So an extra output reads them all, one barrier keeps
        # that output alive, and another hides any constant that the compiler could move inside.
        outputs = jax.jit(steps)(*barrier((list(traced.consts), jax.tree.leaves(arguments))))
        if all(map(_fusable, jaxprs.equations(traced))):
            outputs = set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(jax.tree.structure(shapes), barrier(outputs)[0])

    return call


def _touch(arrays: list[Any]) -> Any:
    numeric = (array for array in arrays if jnp.size(array) and not jnp.issubdtype(array.dtype, jax.dtypes.extended))
    return sum(lax.reshape(lax.slice(a, [0] * a.ndim, [1] * a.ndim), ()).astype(jnp.float32) for a in numeric)


def _fusable(equation: Any) -> bool:
    if equation.primitive.name == "dot_general":
        # An inner product in each lane becomes a plain loop; a matrix product would call a library.
        (contracted, _), (batch, _) = equation.params["dimension_numbers"]
        return all(operand.aval.ndim == len(contracted) + len(batch) for operand in equation.invars)
    return equation.primitive.name in FUSABLE

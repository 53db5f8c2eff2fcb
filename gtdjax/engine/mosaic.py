"""Running a scalar function on each thread of a GPU, through Pallas.

Pallas takes a scalar to be the same in all 128 threads of a block, but compiles it as each thread's own. So scalar
code that starts from the thread's number is plain thread-parallel code, with loops and branches of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as pallas
from jax.extend.core import JaxprEqn
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from gtdjax.engine import scalar_rules
from gtdjax.engine.scalar_rules import Scalar

THREADS = 128

FROM_LIBDEVICE = {
    **{name: name for name in "acos acosh asin asinh atan atanh cbrt ceil cosh erfc expm1 floor log1p".split()},  # noqa: SIM905
    **{name: name for name in ("nextafter", "pow", "sinh", "tan")},
    "erf_inv": "erfinv",
    "rem": "fmod",
}
"""The functions of floats that Pallas lacks, and their names in CUDA's library."""


def launch(
    thread: Callable[..., None], count: int, inputs: Sequence[Array], outputs: Sequence[jax.ShapeDtypeStruct]
) -> list[Array]:
    """``thread(number, *references)`` for each number below ``count``. Spare threads repeat the last."""

    def gtdjax_threads(*references: jax.Ref) -> None:
        number = lax.axis_index("block") * np.int32(THREADS) + _place_in_block()
        thread(lax.min(number, np.int32(count - 1)), *references)

    # The threads share nothing, and a barrier would hang those that a branch has parted.
    options = pallas.CompilerParams(lowering_semantics=pallas.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)
    grid = (math.ceil(count / THREADS),)
    kernel = pallas.kernel(
        gtdjax_threads, out_type=list(outputs), grid=grid, grid_names=("block",), compiler_params=options
    )
    return list(kernel(*inputs))


def bind(equation: JaxprEqn, operands: Sequence[Scalar]) -> Scalar:
    """An elementwise operation, from CUDA's library where Pallas lacks it."""
    name = equation.primitive.name
    first = operands[0]
    if name in FROM_LIBDEVICE and jnp.issubdtype(first.dtype, jnp.floating):
        return _from_libdevice(FROM_LIBDEVICE[name], *(jnp.asarray(each, first.dtype) for each in operands))
    return scalar_rules.elementwise(equation, operands)


def _scalar_type(dtype: np.dtype) -> pallas.ShapeDtypeStruct:
    return pallas.ShapeDtypeStruct((), dtype, pallas.Layout.WG_SPLAT(()))


def _place_in_block() -> Array:
    @pallas.inline_mgpu(return_type=_scalar_type(np.dtype(np.int32)))
    def place(_: mgpu.LaunchContext) -> mgpu.FragmentedArray:
        number = arith.index_cast(ir.IntegerType.get_signless(32), gpu.thread_id(gpu.Dimension.x))
        return mgpu.FragmentedArray.splat(number, (), is_signed=True)

    return place()


def _from_libdevice(name: str, *operands: Array) -> Array:
    dtype = operands[0].dtype
    symbol = f"__nv_{name}{'f' if dtype == np.float32 else ''}"

    @pallas.inline_mgpu(arg_types=(pallas.Layout.WG_SPLAT(()),) * len(operands), return_type=_scalar_type(dtype))
    def call(context: mgpu.LaunchContext, *arguments: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        values = [each.registers.item() for each in arguments]
        kind = values[0].type
        if symbol not in ir.SymbolTable(context.module.operation):
            signature = ir.Type.parse(f"!llvm.func<{kind} ({', '.join([str(kind)] * len(values))})>")
            with ir.InsertionPoint.at_block_begin(context.module.body):
                llvm.LLVMFuncOp(symbol, ir.TypeAttr.get(signature))
        return mgpu.FragmentedArray.splat(cast(ir.Value, llvm.call(kind, values, [], [], callee=symbol)), ())

    return call(*operands)

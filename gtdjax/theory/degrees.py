"""Whether a traced function is affine in some of its inputs, read off its operations."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from gtdjax.core import jaxprs

LINEAR = frozenset(
    """
    add add_any broadcast_in_dim concatenate conj copy cumsum device_put name neg optimization_barrier pad real
    reduce_sum reshape rev slice split squeeze stack stop_gradient sub transpose unstack
    """.split()  # noqa: SIM905
)

LINEAR_OPERANDS = {
    "select_n": slice(1, None),
    "div": slice(0, 1),
    "gather": slice(0, 1),
    "dynamic_slice": slice(0, 1),
    "dynamic_update_slice": slice(0, 2),
    "triangular_solve": slice(1, 2),
    "custom_linear_solve": slice(-1, None),
    **dict.fromkeys(("scatter", "scatter-add", "scatter_add"), slice(0, None, 2)),
}
"""Operations that are linear in these operands, as long as the others are fixed."""


class Degree(NamedTuple):
    """0 for a value that does not depend on the inputs, 1 for an affine one, and otherwise 2, with the ``cause``."""

    order: int
    cause: str = ""

    @property
    def affine(self) -> bool:
        return self.order <= 1


FIXED = Degree(0)


def product(left: Degree, right: Degree) -> Degree:
    return Degree(2, "a product") if left.order == right.order == 1 else max(left, right)


def of_outputs(jaxpr: jaxprs.AnyJaxpr, inputs: Sequence[Degree]) -> list[Degree]:
    return jaxprs.interpret(jaxpr, inputs, lambda _: FIXED, _of_equation)


def _of_equation(equation: JaxprEqn, operands: list[Degree]) -> list[Degree]:
    if (called := jaxprs.callee(equation)) is not None:
        return of_outputs(called, operands)
    if equation.primitive.name == "cond" and operands[0] == FIXED:
        branches = (of_outputs(branch, operands[1:]) for branch in equation.params["branches"])
        return [max(outputs) for outputs in zip(*branches, strict=True)]
    return [_of_operation(equation, operands)] * len(equation.outvars)


def _of_operation(equation: JaxprEqn, operands: list[Degree]) -> Degree:
    name = equation.primitive.name
    highest = max(operands, default=FIXED)
    if highest.order != 1 or name in LINEAR:
        return highest
    if name in ("mul", "dot_general"):
        return product(*operands)
    if name == "convert_element_type" and jnp.issubdtype(equation.params["new_dtype"], jnp.floating):
        return highest
    if name == "integer_pow" and equation.params["y"] == 1:
        return highest
    linear = range(len(operands))[LINEAR_OPERANDS.get(name, slice(0))]
    if all(degree == FIXED for position, degree in enumerate(operands) if position not in linear):
        return highest
    return Degree(2, f"the operation {name}")

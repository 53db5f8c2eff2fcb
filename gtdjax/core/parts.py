"""Frozen dataclasses that are JAX pytrees: numbers are leaves, structure is static."""

import copy
import dataclasses
import functools
from typing import Any, Self, cast, dataclass_transform

import jax
import numpy as np
import xarray as xr

Number = Any
"""A hyperparameter: a number, a swept ``xarray.DataArray``, or a JAX array inside a computation."""


def static(**options: Any) -> Any:
    """Declare a field that is part of the structure. A new value of it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field, static))
class Part:
    """Base of algorithms and their parts. A subclass becomes a frozen dataclass and a pytree."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        jax.tree_util.register_pytree_with_keys(cls, _flatten, functools.partial(_unflatten, cls))

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _with(self, **values: Any) -> Self:
        """A copy with other values, which are trusted."""
        other = copy.copy(self)
        other._set(**values)
        return other

    def __repr__(self) -> str:
        shown = []
        for field in _fields(cast(Any, type(self))):
            value = getattr(self, field.name)
            is_default = value is field.default or (isinstance(value, float | str) and value == field.default)
            if field.repr and not is_default:
                shown.append(f"{field.name}={describe(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"


def describe(value: Any) -> str:
    """A short, one-line form of a hyperparameter."""
    if isinstance(value, xr.DataArray):
        return f"<{' × '.join(f'{size} {name}' for name, size in value.sizes.items())}>"
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 8 else f"<array of shape {value.shape}>"
    return repr(value)


@functools.cache
def _fields(kind: Any) -> tuple[dataclasses.Field, ...]:
    """In the order of the constructor's arguments, which is also the order of a result's axes."""
    return tuple(sorted(dataclasses.fields(kind), key=lambda field: bool(field.kw_only)))


def _flatten(part: Part) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, Any], ...]]:
    children, structure = [], []
    for field in _fields(cast(Any, type(part))):
        value = getattr(part, field.name)
        if field.metadata.get("static") or isinstance(value, str):
            structure.append((field.name, value))
        else:
            children.append((jax.tree_util.GetAttrKey(field.name), value))
    return children, tuple(structure)


def _unflatten(cls: Any, structure: tuple[tuple[str, Any], ...], children: Any) -> Part:
    # JAX rebuilds pytrees around placeholders, so this must not validate.
    part = object.__new__(cls)
    fixed = dict(structure)
    names = [field.name for field in _fields(cls) if field.name not in fixed]
    part._set(**fixed, **dict(zip(names, children, strict=True)))
    return part

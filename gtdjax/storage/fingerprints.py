"""Hashes of the settings of a study. They ignore names, users' code, and where and in what pieces it is computed."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from gtdjax.core.parts import Part
from gtdjax.problems.control import ControlProblem
from gtdjax.rules.functions import Code


def fingerprint(value: object) -> str:
    digest = hashlib.sha256()
    for token in _tokens(value):
        digest.update(token if isinstance(token, bytes) else f"{token};".encode())
    return digest.hexdigest()


def _tokens(value: object) -> Iterator[object]:
    if isinstance(value, Code):
        yield "code"
    elif isinstance(value, ControlProblem):
        yield from _tokens([value.table, value.rewards, value.recurrent_state, value.reward_std, value.features])
    elif isinstance(value, xr.DataArray):
        yield from _tokens([list(value.dims), value.values])
    elif dataclasses.is_dataclass(value):
        yield type(value).__name__ if _is_gtdjax(type(value)) else "a user's class"
        yield from _tokens(_settings(value))
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield key
            yield from _tokens(value[key])
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _tokens(item)
    elif isinstance(value, str) or value is None:
        yield value
    else:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            # An option of a user's class, which acts through its code alone.
            yield "code"
            return
        yield array.shape
        yield _rounded(array).tobytes() if array.dtype.kind == "f" else array.astype("<i8").tobytes()


def _is_gtdjax(kind: type) -> bool:
    return kind.__module__.startswith("gtdjax.")


def _settings(instance: object) -> dict[str, object]:
    """Leaving out gtdjax's own defaults lets a later release add a field without disowning stored results."""
    own_base = next((base for base in type(instance).__mro__ if _is_gtdjax(base)), object)
    defaults = {name: field.default for name, field in getattr(own_base, "__dataclass_fields__", {}).items()}
    names = [field.name for field in dataclasses.fields(instance) if field.compare]  # type: ignore[arg-type]
    values = {name: getattr(instance, name) for name in names if name != "name" or isinstance(instance, Part)}
    return {
        name: each for name, each in values.items() if not _is_default(each, defaults.get(name, dataclasses.MISSING))
    }


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _rounded(array: np.ndarray) -> np.ndarray:
    # Machines differ in the last bits of functions such as geomspace, and must still agree on a study.
    mantissa, exponent = np.frexp(array.astype("<f8"))
    return np.ldexp(np.round(mantissa * 2.0**36), exponent - 36) + 0.0

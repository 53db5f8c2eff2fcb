"""Hashes of what a study computes. They ignore names, and where and in what pieces it is computed."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from gtdjax.problems.control import ControlProblem
from gtdjax.rules.functions import Code


def fingerprint(value: Any) -> str:
    digest = hashlib.sha256()
    for token in _tokens(value):
        digest.update(token if isinstance(token, bytes) else f"{token};".encode())
    return digest.hexdigest()


def _tokens(value: Any) -> Iterator[Any]:
    if isinstance(value, Code):
        yield value.fingerprint
    elif isinstance(value, ControlProblem):
        yield from _tokens([value.table, value.rewards, value.recurrent_state, value.reward_std, value.features])
    elif isinstance(value, xr.DataArray):
        yield from _tokens([list(value.dims), value.values])
    elif dataclasses.is_dataclass(value):
        # Leaving out defaults lets a later release add a field without disowning stored results.
        given = {field: getattr(value, field.name) for field in dataclasses.fields(value) if field.name != "name"}
        yield type(value).__name__
        yield from _tokens({field.name: each for field, each in given.items() if not _is_default(each, field.default)})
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
        yield array.shape
        yield _rounded(array).tobytes() if array.dtype.kind == "f" else array.astype("<i8").tobytes()


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _rounded(array: np.ndarray) -> np.ndarray:
    # Machines differ in the last bits of functions such as geomspace, and must still agree on a study.
    mantissa, exponent = np.frexp(array.astype("<f8"))
    return np.ldexp(np.round(mantissa * 2.0**36), exponent - 36) + 0.0

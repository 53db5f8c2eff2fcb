"""Refusing work that cannot fit in memory, before it starts."""

from gtdjax.core import resources


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"


def require_memory(needed: float, what: str, remedy: str) -> None:
    if needed > 2**26 and needed > (free := 0.8 * resources.free_memory()):
        raise ValueError(f"{what} needs {format_bytes(needed)} of memory, but {format_bytes(free)} is free; {remedy}")

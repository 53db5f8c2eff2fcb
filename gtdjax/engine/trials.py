"""Trying a kernel against the plainest one before it is trusted, since only a device can show that it is right."""

import jax
import numpy as np
from jaxtyping import PyTree

from gtdjax.engine import compilation
from gtdjax.engine.accelerator import Accelerator
from gtdjax.engine.compilation import Executable, Signature
from gtdjax.engine.kernel import Call

STEPS = 32
TOLERANCES = {"float64": 1e-7, "float32": 1e-2}

_tried: dict[tuple[Signature, jax.Device], Executable] = {}


def executable(signature: Signature, device: jax.Device) -> Executable:
    """The kernel that would run, as far as is known without a trial."""
    return _tried.get((signature, device)) or compilation.executable(signature, device)


def trusted(signature: Signature, device: jax.Device, arguments: tuple[PyTree, ...], steps: int) -> Executable:
    """The kernel, or its fallback if they differ after ``steps`` from the ``arguments`` of a first tile."""
    candidate = executable(signature, device)
    if not candidate.backend.needs_trial or (signature, device) in _tried or not steps:
        return candidate
    program = compilation.program(signature)
    stops = np.linspace(0, steps, program.plan.rounds * program.plan.slots + 1)[1:].astype(np.int64)
    stops[program.plan.slots - 1 :] = steps
    call = Call._make((*map(np.int64, (1, -1, 1)), stops.reshape(program.plan.rounds, -1), np.array([1, steps + 1])))
    reference = compilation.compiled(program, Accelerator(), device)
    expected = jax.device_get(reference.compiled(*arguments, call))
    try:
        found = jax.device_get(candidate.compiled(*arguments, call))
        failure = _difference(found, expected, TOLERANCES[program.plan.dtype.name])
    except jax.errors.JaxRuntimeError as error:
        failure = f"does not run ({str(error).splitlines()[0]})"
    if failure is not None:
        assert candidate.backend.fallback is not None
        candidate = compilation.compiled(program, candidate.backend.fallback, device)._replace(failure=failure)
    _tried[signature, device] = candidate
    return candidate


def _difference(found: PyTree, expected: PyTree, tolerance: float) -> str | None:
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        if not _agree(ours, theirs, tolerance):
            name = jax.tree_util.keystr(path[1:], simple=True, separator=".")
            return f"disagrees with XLA on this device, in {name}"
    return None


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    # A number that nearly cancels is judged by the size of the others, among which some runs may have blown up.
    sample = theirs.ravel()[:: max(1, theirs.size // 100_003)]
    sizes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    are_lost = ~np.isfinite(ours) & ~np.isfinite(theirs)
    with np.errstate(all="ignore"):
        return bool((are_lost | np.isclose(ours, theirs, tolerance, tolerance * typical + 1e-12)).all())

"""Back ends: the ways to advance a tile on a device. All of them run the same rules."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gtdjax.core.jaxprs import AnyJaxpr
from gtdjax.engine import cpu
from gtdjax.engine.lanes import Lanes

P = ParamSpec("P")
T = TypeVar("T")

UNROLL = 8


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """``snapshot_bytes`` bound the states kept for a round of reading, and ``output_bytes`` the results of a call."""

    path: ClassVar[str]
    snapshot_bytes: ClassVar[int]
    output_bytes: ClassVar[int]
    most_tiles_per_call: ClassVar[int]
    relative_time: ClassVar[float]
    """A first guess at the time of a tile, relative to the model of a CPU core."""

    @abc.abstractmethod
    def steps(self, step: Callable[[Array, T], T], run: T, n: Array, stop: Array) -> tuple[T, Array]:
        """Apply ``step(n, run)`` from ``n`` towards ``stop``. Return the run, and the step that it has reached."""

    @property
    @abc.abstractmethod
    def steps_per_pass(self) -> int | None:
        """The steps in one pass of the innermost loop that the host drives, if there is one over steps."""

    def lanes(self, depth: int) -> Lanes:
        return Lanes(depth)

    def fuse(self, function: Callable[P, T], name: str = "kernel") -> Callable[P, T]:
        """``function`` as a single kernel, where the back end can do that."""
        return function

    def obstacles(self, kernel: AnyJaxpr) -> tuple[str, ...]:
        """The operations in a function given to ``fuse`` that keep it from being one kernel."""
        return ()

    def compiler_options(self) -> dict[str, str | int] | None:
        return None

    @property
    def fallback(self) -> "Backend | None":
        """What to use if this back end fails to compile."""
        return None


class PlainCpu(Backend):
    """XLA's own loops, with no tuning."""

    path = "plain CPU"
    # The states kept for one round stay in a second-level cache.
    snapshot_bytes = 2**18
    output_bytes = 2**21
    most_tiles_per_call = 16
    relative_time = 1.0

    def steps(self, step: Callable[[Array, T], T], run: T, n: Array, stop: Array) -> tuple[T, Array]:
        return lax.fori_loop(n, stop, step, run), stop

    @property
    def steps_per_pass(self) -> int | None:
        return 1


class FusedCpu(PlainCpu):
    """Many steps of a tile as one CPU kernel."""

    path = "fused CPU"

    @property
    def steps_per_pass(self) -> int | None:
        return None

    def lanes(self, depth: int) -> Lanes:
        return Lanes(depth, cpu.barrier, skips=True)

    def fuse(self, function: Callable[P, T], name: str = "kernel") -> Callable[P, T]:
        return cpu.one_kernel(function, name)

    def obstacles(self, kernel: AnyJaxpr) -> tuple[str, ...]:
        return cpu.obstacles(kernel)

    def compiler_options(self) -> dict[str, str | int]:
        return cpu.compiler_options()

    @property
    def fallback(self) -> Backend:
        return PlainCpu()


@dataclasses.dataclass(frozen=True)
class Accelerator(Backend):
    """XLA on a GPU. ``stride`` steps run without a result going back to the host."""

    path = "XLA accelerator"
    snapshot_bytes = 2**28
    output_bytes = 2**28
    most_tiles_per_call = 1
    relative_time = 0.01

    stride: int

    def steps(self, step: Callable[[Array, T], T], run: T, n: Array, stop: Array) -> tuple[T, Array]:
        def masked_step(run: T, n: Array) -> tuple[T, None]:
            return jax.tree.map(lambda new, old: jnp.where(n < stop, new, old), step(n, run), run), None

        # An accelerator must know a loop's length in advance, or it asks the host at every step.
        run, _ = lax.scan(masked_step, run, n + jnp.arange(self.stride), unroll=self.steps_per_pass)
        return run, jnp.minimum(stop, n + self.stride)

    @property
    def steps_per_pass(self) -> int:
        return min(UNROLL, self.stride)


def on_cpu(function: Callable[Concatenate[Backend, P], T]) -> Callable[P, T]:
    """``function`` compiled for the CPU in float64, on the fused back end or, if that fails, on the plain one."""

    @functools.cache
    def compiled(backend: Backend) -> Callable[..., T]:
        return jax.jit(functools.partial(function, backend), compiler_options=backend.compiler_options())

    chosen: list[Backend] = [FusedCpu()]

    def call(*arguments: P.args, **named: P.kwargs) -> T:
        with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            try:
                return compiled(chosen[0])(*arguments, **named)
            except Exception:
                if (fallback := chosen[0].fallback) is None:
                    raise
            # A fault that is not the tuning's is raised again here.
            result = compiled(fallback)(*arguments, **named)
            chosen[0] = fallback
            return result

    return call

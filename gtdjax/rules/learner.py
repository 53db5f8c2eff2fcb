"""What every algorithm is to the engine: a pytree with ``init`` and ``step`` for one run."""

import abc
from typing import ClassVar, Self

import jax
import numpy as np
import xarray as xr
from jax.typing import DTypeLike
from jaxtyping import PyTree

from gtdjax.core import identity, jaxprs
from gtdjax.core.parts import Part, fields_of, is_built_in, map_parts, parts_in
from gtdjax.core.sweeps import first_cell, swept_leaves
from gtdjax.problems.instances import Instances
from gtdjax.rules import cues
from gtdjax.rules.cues import Cue
from gtdjax.rules.description import ControlDescription, Description
from gtdjax.rules.functions import first_line
from gtdjax.rules.shapes import Scalar, Values
from gtdjax.rules.stepsizes import Schedule


class Learner(Part):
    """Anything that ``simulate`` can run."""

    problem_type: ClassVar[type[object]]

    @property
    @abc.abstractmethod
    def description(self) -> Description | ControlDescription:
        """What the theory may know."""

    @abc.abstractmethod
    def stepsizes(self, count: Scalar, dtype: DTypeLike = float) -> dict[str, Scalar]:
        """The stepsizes of update number ``count``, by name."""

    @abc.abstractmethod
    def watched(self, state: PyTree) -> tuple[Values, ...]:
        """The arrays that must stay finite for a run not to have diverged."""

    @abc.abstractmethod
    def shared_settings(self) -> PyTree:
        """The settings in which runs must agree to share work other than the trajectory."""

    @abc.abstractmethod
    def begin(self, cue: Cue) -> PyTree:
        """``init``, on made-up inputs."""

    @abc.abstractmethod
    def rehearse(self, state: PyTree, cue: Cue) -> tuple[PyTree, PyTree]:
        """``step``, on made-up inputs, and whatever else a call may compute from the learner's parts."""

    def finish(self, state: PyTree) -> PyTree:
        """The last state, with all that is computed on reading worked out now, in the precision of the run."""
        return state

    def hyperparameters(self) -> dict[str, xr.DataArray]:
        """The swept hyperparameters as resolved, by name."""
        return swept_leaves(self)

    def bind(self, problem: object) -> Self:
        """The algorithm, checked against a problem and completed from it, for instance with its θ₀."""
        instances = Instances.of(problem, None, self.problem_type)
        return self._fitted(instances)._identified(instances)

    def _fitted(self, instances: Instances) -> Self:
        bound = {}
        for field in fields_of(type(self)):
            part = getattr(self, field.name)
            if isinstance(part, Schedule):
                bound[field.name] = part.bind(field.name)
            elif isinstance(part, Part) and hasattr(part, "bind"):
                bound[field.name] = part.bind(instances)
        return self._with(**bound)

    def _identified(self, instances: Instances) -> Self:
        """With each part of a user's class marked by what its code computes now, so that no cache can be stale."""
        own = [part for part in parts_in(self) if not is_built_in(type(part))]
        if not own:
            return self
        for part in own:
            _check_fields(part)
        key = identity.identify(self._rehearsal(instances).jaxpr).key()
        return map_parts(lambda part: part if is_built_in(type(part)) else part._with(code_identity=key), self)

    def _rehearsal(self, instances: Instances) -> jaxprs.Traced:
        name = type(self).__name__
        try:
            with jax.enable_x64():
                return jaxprs.trace(_first_step, first_cell(self), cues.blank(instances.first.n_features))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                f"{name} uses a traced number as a Python or NumPy value. Compute with jax.numpy, choose with "
                f"jnp.where, and declare an option with gtdjax.static(default=…). JAX says: {first_line(error)}"
            ) from error

    def _refuse_sweeps(self) -> None:
        if names := list(swept_leaves(self)):
            raise ValueError(f"init and step handle one run, but {names[0]} is swept; use simulate, replay or jax.vmap")


def _first_step(learner: Learner, cue: Cue) -> tuple[PyTree, PyTree]:
    return learner.rehearse(learner.begin(cue), cue)


def _check_fields(part: Part) -> None:
    name = type(part).__name__
    if undeclared := vars(part).keys() - {field.name for field in fields_of(type(part))} - {"code_identity"}:
        raise ValueError(f"{name} sets {min(undeclared)}, which a run would lose; declare it as a field or a property")
    for path, leaf in jax.tree.leaves_with_path(part):
        if not isinstance(leaf, int | float | np.number | np.bool_ | np.ndarray | jax.Array | xr.DataArray):
            place = jax.tree_util.keystr(path)
            raise ValueError(f"{name}{place} is {leaf!r}, not a number; declare it with gtdjax.static(default=…)")
    for field in fields_of(type(part)):
        if field.metadata.get("static"):
            try:
                hash(getattr(part, field.name))
            except TypeError:
                raise ValueError(
                    f"{name}.{field.name} is static, so it must be hashable, such as a number, text or a tuple, "
                    "and cannot be swept; to compare options, pass a dict of algorithms"
                ) from None

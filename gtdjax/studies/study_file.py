"""Reading a study from TOML. A file names only gtdjax's own classes, and never runs code."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import gtdjax as gj
from gtdjax.analysis import limits
from gtdjax.core.checks import one_of, whole
from gtdjax.core.sweeps import Sweep
from gtdjax.problems import readers
from gtdjax.simulation.request import Request
from gtdjax.studies.expressions import evaluate

ALGORITHMS = "GTDa GTDb TD GTD2 ProximalGTD2 TDRC HTD ETD GTD0 TrueOnlineGTD LSTD ActorCritic OnlineActorCritic".split()  # noqa: SIM905
PROBLEMS = [name for name in gj.problems.__all__ if name.islower() and name not in ("features", "read_tables")]
KINDS: dict[str, Callable[..., Any]] = {
    "mdp": gj.Problem.from_mdp,
    "chains": gj.Problem.from_chains,
    "control": gj.ControlProblem,
    "gymnasium": gj.Problem.from_gymnasium,
}
_STEPSIZES = (gj.stepsizes, ["Power"])
_LAMBDAS = (gj.lambdas, ["ByState", "Scaled", "Retrace", "TruncatedRetrace", "TreeBackup", "ABTD", "Composite"])
PARTS: dict[str, tuple[Any, list[str]]] = {
    **dict.fromkeys(("alpha", "beta", "stepsize", "actor_stepsize"), _STEPSIZES),
    **dict.fromkeys(("lam", "rules"), _LAMBDAS),
    "trace_clip": (gj.clips, ["Rescale", "Componentwise"]),
    "regularizer": (gj.regularizers, ["Ridge", "Power"]),
    "mirror": (gj.mirrors, ["QNorm"]),
    "policy": (gj.policies, ["Softmax", "BinaryNetwork"]),
}
OPTIMIZERS = ("adam", "adamax", "amsgrad", "adagrad", "adadelta", "rmsprop", "sgd")
WORDS = ("x_update", "features")
"""Keys whose text is not arithmetic."""


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    """The table [report]. ``sensitivity`` is the axis of that figure, and ``lines`` the axis of its lines."""

    metric: str | None = None
    score: str = "auc"
    sensitivity: str | None = None
    lines: str | None = None
    mean_path: bool = False


@dataclasses.dataclass(frozen=True)
class Study:
    """``options`` are keywords of ``limits.study`` if ``is_limit_study``, and otherwise of ``simulate``."""

    path: Path
    title: str
    problem: Any
    algorithms: dict[str, Any]
    options: dict[str, Any]
    is_limit_study: bool
    report: ReportOptions

    @property
    def algorithm(self) -> Any:
        """The algorithm, or the dict of them if there are several."""
        return self.algorithms if len(self.algorithms) > 1 else next(iter(self.algorithms.values()))


class _Located(ValueError):
    """An error whose message already says where in the file it is."""


@contextlib.contextmanager
def located(path: Path, key: str = "") -> Iterator[None]:
    try:
        yield
    except _Located:
        raise
    except (ValueError, TypeError) as error:
        raise _Located(f"{path}: {f'[{key}] ' if key else ''}{error}") from error


def _table(value: Any, valid: Any = None, required: Any = ()) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a table; got {value!r}")
    for key in value if valid is not None else ():
        one_of("key", key, valid)
    if missing := [key for key in required if key not in value]:
        raise ValueError(f"needs the key {missing[0]!r}")
    return dict(value)


def _keywords(function: Callable[..., Any], given: Any, hidden: Any = (), supplied: Any = ()) -> dict[str, Any]:
    parameters = {name: each for name, each in inspect.signature(function).parameters.items() if name not in hidden}
    required = [name for name, each in parameters.items() if each.default is each.empty and name not in supplied]
    return _table(given, parameters, required)


def read(path: Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """``overrides`` replace ``seeds`` or ``steps``."""
    with located(path):
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("is not UTF-8 text; save it as UTF-8") from None
        _table(
            document, ("title", "problem", "axes", "algorithms", "run", "limits", "report"), ("problem", "algorithms")
        )
        if ("run" in document) == (is_limit_study := "limits" in document):
            raise ValueError("needs either a table [run] or a table [limits]")
    with located(path, "axes"):
        axes = {name: _axis(name, values) for name, values in _table(document.get("axes", {})).items()}
    with located(path, "algorithms"):
        tables = _table(document["algorithms"])
        if not tables:
            raise ValueError("needs one algorithm or more")
    algorithms = {}
    for name, table in tables.items():
        with located(path, f"algorithms.{name}"):
            algorithms[name] = _part({"type": name} | _table(table), gj, ALGORITHMS, axes)
    with located(path, "axes"):
        if unused := [name for name in axes if name not in Sweep.of(algorithms).dims]:
            raise ValueError(
                f'no algorithm uses the axis {unused[0]!r}; use it, as in {unused[0]} = "{unused[0]}", or remove it'
            )
    with located(path, section := "limits" if is_limit_study else "run"):
        options = _options(_table(document[section]), is_limit_study, overrides or {})
    with located(path, "report"):
        report = ReportOptions(**_keywords(ReportOptions, document.get("report", {})))
        one_of("score", report.score, ("auc", "final"))
        for dim in filter(None, (report.sensitivity, report.lines)):
            one_of("axis", dim, axes)
        if report.metric is not None and not is_limit_study:
            means = [name.removeprefix("mean_") for name in options.get("statistics", ()) if name.startswith("mean_")]
            one_of(
                "recorded metric",
                report.metric,
                [*np.atleast_1d(options.get("record", ["rmspbe", "rmsve", "average_reward"])), *means],
            )
    with located(path, "problem"):
        problem = _problem(_table(document["problem"]), path.parent)
    return Study(path, str(document.get("title", path.stem)), problem, algorithms, options, is_limit_study, report)


def _values(name: str, values: Any) -> Any:
    """A list, or a table such as {geomspace = [first, last, count]}."""
    if not isinstance(values, Mapping):
        return (
            [evaluate(each, {}) if isinstance(each, str) else each for each in values]
            if isinstance(values, list)
            else values
        )
    spacings: dict[str, Any] = {
        "geomspace": np.geomspace,
        "linspace": np.linspace,
        "powers_of_two": functools.partial(np.logspace, base=2),
    }
    if len(table := _table(values, spacings)) != 1 or np.shape(ends := next(iter(table.values()))) != (3,):
        raise ValueError(f"{name} must be a list, or one spacing such as {{ geomspace = [first, last, count] }}")
    return spacings[next(iter(table))](*_values(name, ends[:2]), whole(f"the count of {name}", ends[2], 1, 10**7))


def _axis(name: str, values: Any) -> Any:
    return gj.axis(name, _values(name, values))


def _part(table: dict[str, Any], module: Any, names: list[str], axes: dict[str, Any]) -> Any:
    kind = getattr(module, one_of("type", _table(table, required=["type"])["type"], names))
    given = _keywords(kind, {key: value for key, value in table.items() if key != "type"}, ("states", "actions"))
    return kind(**{key: _setting(key, value, axes) for key, value in given.items()})


def _setting(key: str, value: Any, axes: dict[str, Any]) -> Any:
    if key == "optimizer":
        table = _table({"type": value} if isinstance(value, str) else value, required=["type"])
        optimizer = getattr(importlib.import_module("optax"), one_of("optimizer", table.pop("type"), OPTIMIZERS))
        given = _keywords(optimizer, table, ["learning_rate"])
        return functools.partial(optimizer, **{name: _setting(name, each, axes) for name, each in given.items()})
    if isinstance(value, Mapping):
        if key not in PARTS:
            raise ValueError(f"{key} must be a number or arithmetic on axes, not a table")
        return _part(dict(value), *PARTS[key], axes)
    if isinstance(value, list):
        return [_setting(key, each, axes) for each in value]
    return evaluate(value, axes) if isinstance(value, str) and key not in WORDS else value


def _options(table: dict[str, Any], is_limit_study: bool, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if is_limit_study and "steps" in overrides:
        raise ValueError("--steps does not apply to a limit study, whose lengths are burn_in and horizon")
    hidden = ("problem", "algorithm", "out", "client", "shard", "progress")
    options = _keywords(limits.study if is_limit_study else Request.read, table, hidden, overrides)
    options |= {key: _values(key, options[key]) for key in ("epsilon", "thresholds") if key in options}
    if "steps" in overrides and "steps" in options:
        # What is given in steps keeps its place in the run.
        stretch = overrides["steps"] / whole("steps", options["steps"], 1)
        options |= {
            key: [round(step * stretch) for step in options[key]]
            for key in ("window", "at")
            if isinstance(options.get(key), list)
        }
    options |= overrides
    if not is_limit_study:
        Request.read(**options)
    return options


def _problem(table: dict[str, Any], folder: Path) -> Any:
    if "kind" not in table and table.keys() & {"transitions", "behavior"}:
        table["kind"] = "chains" if "transitions" not in table else "mdp" if "behavior" in table else "control"
    if "kind" in table:
        build = KINDS[one_of("kind", table.pop("kind"), KINDS)]
        given = _keywords(build, table, supplied=["rewards"])
        return build(**_keywords(build, readers.read_tables(folder, **given)))
    if "name" not in table:
        _table(table, ("name", "kind", *readers.TABLES), ["name"])
    build = getattr(gj.problems, one_of("problem", table.pop("name"), PROBLEMS))
    _table(table, [*inspect.signature(build).parameters, "per_seed"])
    if not table.pop("per_seed", False):
        return build(**table)
    if "seed" not in inspect.signature(build).parameters or "seed" in table:
        raise ValueError("per_seed needs a problem that takes a seed, and no key seed")
    return functools.partial(build, **table)

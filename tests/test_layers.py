import ast
import inspect
import re
from pathlib import Path

import gtdjax as gj

LAYERS = ["core", "problems", "rules", "engine", "theory", "storage", "simulation", "analysis", "studies"]
ROOT = Path(gj.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_between_the_layers_run_one_way():
    assert sorted(path.parent.name for path in ROOT.glob("*/__init__.py")) == sorted(LAYERS)
    for rank, layer in enumerate(LAYERS):
        for path in (ROOT / layer).glob("*.py"):
            upward = [
                name
                for name in imported(path)
                if name.startswith(tuple(f"gtdjax.{above}" for above in LAYERS[rank + 1 :]))
            ]
            assert not upward, path


def test_the_engine_knows_no_algorithm_by_name():
    names = {
        name for name in gj.__all__ if inspect.isclass(kind := getattr(gj, name)) and hasattr(kind, "problem_type")
    }
    used = {name.rpartition(".")[2] for path in (ROOT / "engine").glob("*.py") for name in imported(path)}
    assert len(names) > 10 and not names & used


def test_every_public_name_has_a_docstring_of_its_own():
    for module in (gj, *(value for name in gj.__all__ if inspect.ismodule(value := getattr(gj, name)))):
        for name in module.__all__:
            documented = getattr(module, name).__doc__
            assert documented and not re.match(rf"{name}\(\w+[:,]", documented), f"{module.__name__}.{name}"

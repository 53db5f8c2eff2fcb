"""Tables and figures from a study's folder. They need nothing but the folder."""

import io
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from gtdjax.analysis import compare, plots, style
from gtdjax.storage import files, loading
from gtdjax.storage.folder import Folder

SINGLE_FILE_BYTES = 2**26
PRINTED_ROWS = 24


def write(out: Any) -> str:
    """Write the report into the folder, and return its table and the names of its files as text."""
    folder, result = Folder(out).path, loading.load(out, lazy=True)
    saved = json.loads((folder / "report.json").read_bytes()) if (folder / "report.json").exists() else {}
    theory = {path.stem.removeprefix("theory-"): files.read_dataset(path) for path in folder.glob("theory-*.nc")}
    outputs: dict[str, Any] = (
        _of_limits(result, theory) if "escape_probability" in result else _of_runs(result, theory, saved)
    )
    title, written = saved.get("title", folder.name), []
    for name, output in outputs.items():
        written += _save(folder, name, output, title)
    table = next((each for each in outputs.values() if isinstance(each, pd.DataFrame)), None)
    shown = (
        ""
        if table is None
        else table.to_string(float_format="{:.4g}".format, na_rep="", max_rows=PRINTED_ROWS) + "\n\n"
    )
    advice = f"{result.attrs['mixing']}\n\n" if "mixing" in result.attrs else ""
    return f"{title}\n\n{shown}{advice}Written to {folder}: {', '.join(written) or 'the runs'}"


def _save(folder: Path, name: str, output: Any, title: str) -> list[str]:
    if isinstance(output, xr.Dataset):
        files.write_dataset(folder / f"{name}.nc", output)
        return [f"{name}.nc"]
    if isinstance(output, pd.DataFrame):
        contents = {f"{name}.csv": compare.to_csv(output).encode(), f"{name}.tex": compare.to_latex(output).encode()}
    else:
        output.suptitle(style.text(title), fontsize="medium", wrap=True)
        output.savefig(buffer := io.BytesIO(), format="png", dpi=170)
        contents = {f"{name}.png": buffer.getvalue()}
    for file, data in contents.items():
        files.write(folder / file, data)
    return list(contents)


def _panels(
    count: int, size: tuple[float, float] = (4.6, 3.5), most: int = 3, **options: Any
) -> tuple[Figure, list[Any]]:
    columns = min(count, most) if count != 4 else 2
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns + (count == 1) * 1.4, size[1] * rows + 0.3), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.set_axis_off()
    return figure, axes


def _of_runs(result: xr.Dataset, theory: dict[str, xr.Dataset], saved: dict[str, Any]) -> dict[str, Any]:
    outputs: dict[str, Any] = {"result": result.load()} if result.nbytes <= SINGLE_FILE_BYTES else {}
    known = (
        saved.get("metric"),
        "rmsve",
        "average_reward",
        *(name for name, each in result.items() if each.dims[-1:] == ("step",)),
    )
    if (metric := next((str(name) for name in known if name in result or f"mean_{name}" in result), None)) is None:
        return outputs
    score, needed = (
        saved.get("score", "auc"),
        [name for name in (metric, f"mean_{metric}", "diverged") if name in result],
    )
    named = compare.by_algorithm(result[needed])
    named = {saved["name"]: next(iter(named.values()))} if "name" in saved else named
    # One algorithm is in memory at a time, and only its scores and its best runs are kept.
    scored, chosen = {}, {}
    for name, lazy in named.items():
        own = lazy.compute()
        runs = compare.scores(own, metric, score)
        chosen[name] = own.isel(compare.best_cell(runs, metric))
        scored[name] = _scores_only(own, runs, metric, score)
    outputs["best"] = compare.best(scored, metric, score)
    if len(named) > 1 and result.sizes["seed"] >= 3:
        outputs["differences"] = compare.paired_differences(scored, metric, score)
    if metric in result and result.sizes["step"] > 1:
        outputs["learning_curves"] = _curves(chosen, metric, theory)
    if (x := saved.get("sensitivity")) and (swept := {name: own for name, own in scored.items() if x in own.dims}):
        outputs["sensitivity"] = _sensitivity(swept, x, saved.get("lines"), metric, score)
    return outputs


def _scores_only(own: xr.Dataset, runs: xr.DataArray, metric: str, score: str) -> xr.Dataset:
    ends = own.isel(step=[0, -1]) if "step" in own.dims else own
    return ends.assign({f"mean_{metric}": runs}) if score == "auc" else ends


def _curves(chosen: dict[str, xr.Dataset], metric: str, theory: dict[str, xr.Dataset]) -> Figure:
    curves, paths = [], []
    for index, (name, own) in enumerate(chosen.items()):
        label = {"algorithm": [name]}
        curves.append(own[[metric]].reset_coords(drop=True).expand_dims(label))
        if (path := theory.get(str(index))) is not None and metric in path:
            paths.append(path[[metric]].reset_coords(drop=True).expand_dims(label))
    together, (figure, (ax,)) = xr.concat(curves, "algorithm"), _panels(1)
    mean_path = xr.concat(paths, "algorithm").reindex(algorithm=together.algorithm) if paths else None
    plots.learning_curves(together.isel(algorithm=slice(style.MOST_LINES)), metric, mean_path=mean_path, ax=ax)
    ax.set_title("each algorithm at its best setting", fontsize="small")
    return figure


def _sensitivity(results: dict[str, xr.Dataset], x: str, lines: str | None, metric: str, score: str) -> Figure:
    figure, axes = _panels(len(results), (3.1, 2.5), 4, sharex=True, sharey=True)
    tops = []
    for ax, (name, own) in zip(axes, results.items(), strict=False):
        drawn = lines if lines in own.dims and own.sizes[lines] <= style.MOST_LINES else None
        plots.sensitivity(own, x, lines=drawn, metric=metric, score=score, ax=ax).set_title(
            style.text(name), fontsize="medium"
        )
        ax.tick_params(labelleft=True, labelbottom=True)
        tops.append(ax.get_ylim()[1])
        ax.set_ylabel(ax.get_ylabel() if ax.get_subplotspec().is_first_col() else "")
    axes[0].set_ylim(top=max(tops))
    legends = [ax.get_legend() for ax in axes if ax.get_legend()]
    if legends:
        labels = [text.get_text() for text in legends[0].get_texts()]
        figure.legend(legends[0].legend_handles, labels, loc="outside right center", frameon=False, fontsize="small")
    for legend in legends:
        legend.remove()
    return figure


def _of_limits(study: xr.Dataset, theory: dict[str, xr.Dataset]) -> dict[str, Any]:
    named = compare.by_algorithm(study) if "algorithm" in study.dims else {"": study}
    outputs: dict[str, Any] = {"cells": _stacked({name: _cells(own) for name, own in named.items()})}
    if not (trends := _stacked({name: _trends(own) for name, own in named.items()})).empty:
        outputs["trends"] = trends
    prediction = theory.get("moments")
    if prediction is not None and "bias" not in prediction:
        prediction = prediction.assign(bias=np.nan * prediction.theta_mean)
    return outputs | {"limits": _limits_figure(study, prediction, theory.get("stability"))}


def _stacked(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One table, in which each algorithm may have other axes."""
    if "" in tables:
        return tables[""]
    return pd.concat(
        {name: table.reset_index() for name, table in tables.items()}, names=["algorithm", None]
    ).droplevel(1)


def _cells(study: xr.Dataset) -> pd.DataFrame:
    if "bias_resolved" in study:
        # Below the noise only the upper bound tells anything.
        study = study.assign(bias_norm=study.bias_norm.where(study.bias_resolved | np.isinf(study.bias_norm)))
    columns = ["stepsize_beta", "bias_norm", "bias_norm_low", "bias_norm_high", "variance", "mse", "diverged", "mixed"]
    cells = study[[name for name in columns if name in study]].reset_coords(drop=True)
    if "stepsize_beta" in cells and "beta" not in cells.dims:
        cells = cells.rename(stepsize_beta="beta")
    cells = cells.drop_vars("stepsize_beta", errors="ignore")
    return (cells if cells.dims else cells.expand_dims(cell=[0])).to_dataframe()


def _trends(study: xr.Dataset) -> pd.DataFrame:
    rows: dict[str, np.ndarray] = {}
    for name in ("bias_norm_slope", "variance_slope", "mse_slope", "extrapolated_bias_norm"):
        if name in study and set(study[name].dims) <= {"stepsize"}:
            ends = study[[name, f"{name}_low", f"{name}_high"]].to_dataarray("end")
            if "stepsize" in ends.dims:
                rows |= {f"{name} in {each}": ends.sel(stepsize=each).values for each in ends.stepsize.values}
            else:
                rows[name] = ends.values
    return pd.DataFrame.from_dict(rows, "index", columns=["value", "low", "high"]).rename_axis("quantity")


def _short(label: object) -> str:
    return f"{label:g}" if isinstance(label, float) else style.text(label)


def _limits_figure(study: xr.Dataset, prediction: xr.Dataset | None, stability: xr.Dataset | None) -> Figure:
    dims = list(study.mixed.dims)
    drawings: list[Callable[[Any], Any]] = []
    x = next((dim for dim in dims if dim != "algorithm" and dim in study.stepsize_alpha.dims), None)
    others = [dim for dim in dims if dim != x]
    # Two axes fit in a figure. The others are shown at their first values.
    few = study.isel(dict.fromkeys(others[1:], 0))
    few = few.isel({dim: np.unique(np.linspace(0, few.sizes[dim] - 1, 5).round().astype(int)) for dim in others[:1]})
    if x is not None:
        drawings.append(lambda ax: plots.scaling(few, "bias_norm", prediction=prediction, x=str(x), ax=ax))
        drawings.append(lambda ax: plots.scaling(few, "variance", prediction=prediction, x=str(x), ax=ax))
    ray = few.isel(dict.fromkeys(others[:1], 0))
    ray = ray if x is None else ray.isel({x: np.unique(np.linspace(0, ray.sizes[x] - 1, 6).round().astype(int))})
    place = ", ".join(f"{style.title(dim)} = {_short(ray[dim].item())}" for dim in others)
    drawings.append(lambda ax: plots.escape(ray, ax=ax).set_title(place, fontsize="small"))
    rates = {name: study[f"stepsize_{name}"].variable for name in ("alpha", "beta") if f"stepsize_{name}" in study}
    plane = study.mse.isel(dict.fromkeys(others[1:], 0))
    if (
        len(rates) == plane.ndim == 2
        and "algorithm" not in plane.dims
        and min(plane.shape) > 1
        and {*rates["alpha"].dims, *rates["beta"].dims} == set(plane.dims)
    ):
        plane = xr.DataArray(plane.variable, name="mse").rename({dim: f"_{dim}" for dim in plane.dims})
        coords = {name: ([f"_{dim}" for dim in rate.dims], rate.values) for name, rate in rates.items()}
        drawings.append(lambda ax: plots.heat_map(plane.assign_coords(coords), stability=stability, ax=ax))
    figure, axes = _panels(len(drawings))
    for draw, ax in zip(drawings, axes, strict=False):
        draw(ax)
    return figure

"""``load``: what a folder holds, of any kind of study."""

import os
from typing import Any

import xarray as xr

from gtdjax.core.checks import one_of
from gtdjax.storage import files, plans, seals
from gtdjax.storage.assembly import assemble
from gtdjax.storage.folder import MANIFEST, Folder
from gtdjax.storage.seals import Json, Unsound
from gtdjax.storage.survey import COMPLETE, Survey

ANALYSIS = "limits.nc"


def load(
    out: str | os.PathLike, *, algorithm: str | None = None, partial: bool = False, lazy: bool | None = None
) -> Any:
    """The result stored in the folder ``out``: a Dataset, or the DataTree of a comparison.

    Every file is checked, and nothing in one is executed or unpickled.

    Args:
        algorithm: load only this one of several named algorithms, with just its own axes.
        partial: of an unfinished study, load the seeds that are finished in every setting. If there are none, it is
            the study as it was before it grew.
        lazy: read values only as they are used. By default, a result that is large for the memory is lazy.
    """
    folder = Folder(out)
    kind = existing_manifest(folder)["kind"]
    if kind == "simulation":
        return _simulation(folder, algorithm, partial, lazy)
    return _limit_study(folder, partial) if kind == "limits" else _comparison(folder, algorithm, partial, lazy)


def existing_manifest(folder: Folder) -> dict[str, Json]:
    if folder.manifest is None:
        raise ValueError(f"{folder.path} holds no result of gtdjax: it has no {MANIFEST}")
    return folder.manifest


def listed_parts(folder: Folder) -> list[dict[str, Json]]:
    """For each simulation of a limit study or a comparison: its ``folder``, and what it is of."""
    parts = [] if folder.manifest is None else folder.manifest["parts"]
    return [{"folder": f"alpha-{index}"} for index in range(parts)] if isinstance(parts, int) else parts


def progress(folder: Folder) -> str:
    """What is missing, in words, or "complete"."""
    if (kind := existing_manifest(folder)["kind"]) == "simulation":
        return Survey.of(folder).progress
    states = {part["folder"]: Survey.of(folder.part(part["folder"])).progress for part in listed_parts(folder)}
    if left := [f"{name}: {state}" for name, state in states.items() if state != COMPLETE]:
        return f"{len(left)} of {len(states)} {'stepsizes α' if kind == 'limits' else 'grids'} lack runs; in {left[0]}"
    return _state_of_analysis(folder) if kind == "limits" else COMPLETE


def _state_of_analysis(folder: Folder) -> str:
    try:
        data = folder.read(ANALYSIS, _role_of_analysis(folder))
    except Unsound as error:
        return error.fault
    # An analysis in format 1 has no seal to say which runs it is of.
    if data is None or not (seals.is_sealed(data) or all(plan.is_format_1 for plan in _plans_of_parts(folder))):
        return "the runs are finished but not yet analysed"
    return COMPLETE


def _plans_of_parts(folder: Folder) -> list[plans.StoredPlan]:
    return [plan for part in listed_parts(folder) for plan in plans.read_plans(folder.part(part["folder"]))]


def save_analysis(folder: Folder, analysis: xr.Dataset) -> None:
    folder.write(ANALYSIS, _role_of_analysis(folder), files.to_netcdf(analysis))


def _role_of_analysis(folder: Folder) -> str:
    marks = [plan.mark for plan in _plans_of_parts(folder)]
    return f"analysis of {seals.checksum(' '.join(marks).encode())}"


def _unfinished(folder: Folder, state: str, choice: str = "") -> ValueError:
    return ValueError(f"{folder.path} is unfinished: {state}. Run the study again to finish it{choice}")


def _simulation(folder: Folder, algorithm: str | None, partial: bool, lazy: bool | None) -> xr.Dataset:
    survey = Survey.of(folder)
    if survey.progress == COMPLETE:
        return assemble(folder, survey.plans, survey.finished_seeds, algorithm, lazy)
    if (usable := survey.last_with_finished_seeds()) is None:
        raise _unfinished(folder, survey.progress)
    if not partial:
        what = (
            f"the {usable.finished_seeds.size:,} finished seeds" if usable is survey else "it as it was before it grew"
        )
        raise _unfinished(folder, survey.progress, f", or load it with partial=True for {what}")
    result = assemble(folder, usable.plans, usable.finished_seeds, algorithm, lazy)
    return result.assign_attrs(unfinished=survey.progress)


def _limit_study(folder: Folder, partial: bool) -> xr.Dataset:
    state = progress(folder)
    if state != COMPLETE and not partial:
        raise _unfinished(folder, state)
    # An analysis from before the study grew will do as a part of it.
    if (data := folder.read(ANALYSIS, None)) is None:
        raise _unfinished(folder, state)
    analysis = files.from_netcdf(data)
    return analysis if state == COMPLETE else analysis.assign_attrs(unfinished=state)


def _comparison(folder: Folder, algorithm: str | None, partial: bool, lazy: bool | None) -> xr.DataTree:
    parts = listed_parts(folder)
    if algorithm is not None:
        one_of("algorithm", algorithm, dict.fromkeys(part["algorithm"] for part in parts))
    leaves = {}
    for part in (part for part in parts if algorithm in (None, part["algorithm"])):
        own = folder.part(part["folder"])
        if not partial or Survey.of(own).last_with_finished_seeds() is not None:
            leaves[f"{part['problem']}/{part['algorithm']}"] = _simulation(own, None, partial, lazy)
    if not leaves:
        raise _unfinished(folder, progress(folder))
    return xr.DataTree.from_dict(leaves)

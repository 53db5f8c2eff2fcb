"""What release 0.1.0 stored opens whole, and goes on."""

import shutil

import format_1
import pytest
import xarray as xr
from format_1 import FOLDER

import gtdjax as gj
from gtdjax.studies.cli import main


@pytest.fixture
def copied(tmp_path):
    return lambda name: shutil.copytree(FOLDER / name, tmp_path / name)


def assert_same(stored, fresh):
    assert set(stored.variables) == set(fresh.variables)
    xr.testing.assert_allclose(stored, fresh, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "study", "seeds"),
    [
        ("simulation", format_1.simulation, 3),
        ("control", format_1.control, 2),
        ("own-functions", format_1.own_functions, 2),
    ],
)
def test_a_finished_study_opens_whole_and_takes_more_seeds(name, study, seeds, copied):
    assert_same(gj.load(FOLDER / name), study(seeds))
    folder = copied(name)
    before = {path: path.read_bytes() for path in folder.rglob("pieces/*.nc")}
    assert_same(study(seeds + 1, out=folder), study(seeds + 1))
    assert all(path.read_bytes() == contents for path, contents in before.items())
    assert_same(gj.load(folder), study(seeds + 1))


def test_a_limit_study_opens_whole_and_takes_more_seeds(copied, updates):
    """Its runs are kept. Their analysis is today's, without the statistics that were not taken then."""
    stored = gj.load(FOLDER / "limit-study")
    xr.testing.assert_identical(stored, xr.load_dataset(FOLDER / "limit-study" / "limits.nc"))
    more = format_1.limit_study(5, out=copied("limit-study"))
    assert sum(updates) == more.steps.sum()
    fresh = format_1.limit_study(5)
    assert set(stored) <= set(more) and "joint_escape_probability" in set(fresh) - set(more)
    assert_same(more, fresh[list(more)])
    runs = [name for name in stored if name.startswith("run_")]
    assert_same(stored[runs], more[runs].isel(seed=slice(4)))


@pytest.mark.parametrize("change", [{"strength": 0.11}, {"power": 4}], ids=["algorithm", "record"])
def test_a_study_whose_own_functions_have_changed_is_refused(change, copied):
    with pytest.raises(ValueError, match="holds a different study"):
        format_1.own_functions(3, out=copied("own-functions"), **change)


def test_an_unfinished_study_gives_what_it_has_and_resumes(copied, updates):
    folder = copied("unfinished")
    finished = gj.load(folder, partial=True)
    resumed = format_1.unfinished(out=folder)
    assert sum(updates) == 2 * 100_000
    assert_same(resumed, format_1.unfinished())
    xr.testing.assert_equal(finished, resumed.sel(seed=[0, 1]))


def test_a_command_line_study_is_reported_and_extended(copied, tmp_path, updates):
    folder = copied("command-line")
    stored = gj.load(folder)
    xr.testing.assert_equal(stored, xr.load_dataset(folder / "result.nc"))
    table = (folder / "best.csv").read_text(encoding="utf-8")
    assert not main(["report", str(folder)])
    assert (folder / "best.csv").read_text(encoding="utf-8") == table
    study = str(FOLDER / "command-line" / "study.toml")
    assert not main(["run", study, "--out", str(folder), "--seeds", "4"])
    assert sum(updates) == 5 * 200
    assert not main(["run", study, "--out", str(tmp_path / "fresh"), "--seeds", "4"])
    assert_same(gj.load(folder), gj.load(tmp_path / "fresh"))


def test_a_newer_format_is_refused(copied):
    folder = copied("simulation")
    (folder / "manifest.json").write_text('{"gtdjax_format": 99}')
    with pytest.raises(ValueError, match="needs a newer gtdjax"):
        gj.load(folder)

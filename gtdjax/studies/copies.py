"""A study as it was run: its file with the overrides written in, and the tables that it reads."""

import tomlkit

from gtdjax.problems import readers
from gtdjax.storage import seals
from gtdjax.studies.study_file import Study, has_own_tables

NAME = "study.toml"
OTHER_NAME = "study-as-run.toml"
"""For a folder in which the first is the user's own."""


def as_run(study: Study, name: str) -> dict[str, bytes]:
    """The files by their places in a folder, from which the study runs again."""
    document = tomlkit.parse(f"{study.text.rstrip()}\n")
    section = document["limits" if study.kind == "limits" else "run"]
    assert isinstance(section, dict)
    section.update(study.overridden)
    if "title" not in document:
        document["title"] = study.title
    contents = {}
    for table in filter(has_own_tables, document.get("problems", {"": document.get("problem")}).values()):
        for key in (key for key in readers.TABLES if readers.is_file(key, table.get(key))):
            path, array = readers.place_of(study.path.parent, str(table[key]))
            data = path.read_bytes()
            place = f"inputs/{seals.checksum(data)[:12]}/{path.name}"
            contents[place] = data
            table[key] = place if array is None else f"{place}:{array}"
    return contents | {name: tomlkit.dumps(document).encode()}

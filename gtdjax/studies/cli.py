"""The command line. It imports the rest of gtdjax only when a command needs it, so that help is instant."""

import argparse
import os
import sys
import tomllib
from pathlib import Path
from typing import NoReturn

import gtdjax

BUNDLED = Path(__file__).parent / "bundled"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gtdjax: {message} (see {self.prog} --help)\n")


def _count(text: str) -> int:
    try:
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def _shard(text: str) -> tuple[int, int]:
    part, slash, parts = text.partition("/")
    if not slash:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form I/N")
    return _count(part), _count(parts)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gtdjax", description="Run studies of gradient-TD learning, and report on them.")
    parser.add_argument("--version", action="version", version=f"gtdjax {gtdjax.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    run = command("run", "run a study, or finish or extend it, and write its report")
    check = command("check", "validate a study, say which theorems apply, and estimate its time and size")
    for each in (run, check):
        each.add_argument("study", help="a TOML file, or the name of a bundled study")
        each.add_argument("--seeds", type=_count, metavar="N", help="in place of the study's number of seeds")
        for length in ("steps", "episodes"):
            summary = f"in place of its {length}; a window is scaled to match"
            each.add_argument(f"--{length}", type=_count, metavar="N", help=summary)
    run.add_argument("--out", type=Path, metavar="DIR", help="the folder for the results (default: results/STUDY)")
    run.add_argument("--scheduler", metavar="ADDRESS", help="run on the workers of this Dask scheduler")
    run.add_argument("--shard", type=_shard, metavar="I/N", help="compute only part I of N, counting from 0 or 1")
    run.add_argument("--progress", action=argparse.BooleanOptionalAction, help="the bar (default: in a terminal)")
    command("list", "list the bundled studies")
    init = command("init", "copy a bundled study to edit")
    init.add_argument("study", help="the name of a bundled study")
    init.add_argument("file", type=Path, nargs="?", help="the new file (default: STUDY.toml)")
    command("status", "say how far a study in a folder has come").add_argument("folder", type=Path)
    command("report", "write the tables and figures of a finished study again").add_argument("folder", type=Path)
    return parser


def _bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}


def _study_path(name: str, files_too: bool = True) -> Path:
    if files_too and Path(name).is_file():
        return Path(name)
    if name not in _bundled():
        kinds = "file or bundled study" if files_too else "bundled study"
        raise ValueError(f"there is no {kinds} {name!r}; the bundled ones are {', '.join(_bundled())}")
    return _bundled()[name]


def _execute(arguments: argparse.Namespace) -> str:
    if arguments.command == "list":
        return "\n".join(
            f"{name:18} {tomllib.loads(path.read_text('utf-8'))['title']}" for name, path in _bundled().items()
        )
    if arguments.command == "init":
        source, copy = _study_path(arguments.study, files_too=False), arguments.file or Path(f"{arguments.study}.toml")
        if copy.exists():
            raise ValueError(f"{copy} exists already; name another file")
        copy.write_bytes(source.read_bytes())
        return f"Wrote {copy}. Edit it, and then: gtdjax run {copy}"
    path = _study_path(arguments.study) if "study" in arguments else None
    from gtdjax.studies import commands, reports

    if path is None:
        return (commands.status if arguments.command == "status" else reports.write_again)(arguments.folder)
    overrides = {
        name: value for name in ("seeds", "steps", "episodes") if (value := getattr(arguments, name)) is not None
    }
    if arguments.command == "check":
        return commands.check(path, overrides)
    out = (arguments.out or Path("results", path.stem)).expanduser()
    return commands.run(path, out, overrides, arguments.scheduler, arguments.shard, arguments.progress)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        text = _execute(arguments) if arguments.command else parser.format_help()
        print(text.encode(sys.stdout.encoding or "utf-8", "replace").decode(sys.stdout.encoding or "utf-8"), flush=True)
    except KeyboardInterrupt:
        print("gtdjax: interrupted. What was computed is kept; run the same command to resume", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, MemoryError) as error:
        print("gtdjax:", " ".join(str(error).split()) or "out of memory", file=sys.stderr)
        return 1
    return 0

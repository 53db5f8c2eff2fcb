"""Tables of numbers in CSV and similar text, as NumPy, MATLAB, pandas and spreadsheets save them."""

import csv
import re
from typing import NamedTuple

import numpy as np

SEPARATORS = (";", "\t", "|", ",", " ")
INDEX_NAMES = ("", "state", "states", "s", "index", "id", "unnamed: 0", "row")
MAY_LOOK_LIKE_DECIMALS = ("rewards", "reward_std", "features")

_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?%?|\d+/0*[1-9]\d*|nan|inf)|true|false", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Sheet(NamedTuple):
    """``columns`` and ``labels`` are the names of the columns and of the rows, if there are any."""

    values: np.ndarray
    columns: list[str] | None
    labels: list[str] | None


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_data(cells: list[str]) -> bool:
    """Numbers, perhaps after a label."""
    return bool(cells[0]) and all(map(_is_number, cells[1:] or cells))


def _rows(lines: list[tuple[int, str]], separator: str) -> list[Row]:
    rows = []
    for number, line in lines:
        cells = next(
            csv.reader([line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True)
        )
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(number, cells))
    margin = min((next(i for i, cell in enumerate(row.cells) if cell) for row in rows if len(row.cells) > 1), default=0)
    return [Row(row.line, row.cells[margin:] or row.cells) for row in rows]


def parse(text: str, name: str, rows_expected: int | None = None) -> Sheet:
    """The table for the argument ``name``. ``rows_expected`` tells a header 0, 1, 2, … from a row of data."""
    numbered = enumerate(text.replace("\N{MINUS SIGN}", "-").splitlines(), 1)
    lines = [(number, line) for number, line in numbered if line.strip() and not line.lstrip().startswith(("#", "%"))]

    def fitness(separator: str) -> int:
        return sum(_is_data(row.cells) * len(row.cells) for row in _rows(lines[-5:], separator))

    present = [each for each in SEPARATORS if any(each in line.strip() for _, line in lines[-5:])]
    # A comma between digits is a decimal comma if something else separates the columns.
    separator = next((each for each in present if each in ";\t|"), None) or max(present or ",", key=fitness)
    rows = _rows(lines, separator)
    if separator == "," and _has_decimal_commas(rows, name):
        separator, rows = ";", _rows(lines, ";")
    start = next((index for index, row in enumerate(rows) if _starts_table(row, rows[-1])), None)
    if start is None:
        last = f" (line {rows[-1].line} is {rows[-1].cells}); only the first column may hold text" if rows else ""
        raise ValueError(f"it holds no rows of numbers{last}")
    header, body = rows[start - 1] if start else None, rows[start:]
    _refuse_damaged_first_row(header, body[0])
    if body[-1].cells[0].lower().rstrip(":") in ("total", "sum"):
        raise ValueError(f"line {body[-1].line} is a total, which is no state; remove it")
    if rows_expected is not None and len(body) == rows_expected + 1 and _counts_up(body[0].cells):
        header, body = body[0], body[1:]
    return _sheet(header, body, name, separator)


def _starts_table(row: Row, last: Row) -> bool:
    """A label before 0, 1, 2, … is a header. A label before a number is a title, unless all rows have one."""
    labelled_like_the_rest = _is_number(row.cells[0]) or (
        not _is_number(last.cells[0]) and row.cells[0].lower() not in INDEX_NAMES
    )
    return _is_data(row.cells) and labelled_like_the_rest


def _refuse_damaged_first_row(header: Row | None, first: Row) -> None:
    if (
        header
        and len(header.cells) == len(first.cells)
        and any(map(_is_number, header.cells))
        and not _counts_up(header.cells[1:])
    ):
        columns = [index for index, cell in enumerate(header.cells) if not _is_number(cell)]
        column = columns[0] if _is_number(first.cells[0]) else columns[-1]
        raise ValueError(f"line {header.line}, column {column + 1}: {header.cells[column]!r} is not a number")


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(first + index) for index in range(len(cells))] for first in (0, 1))


def _has_decimal_commas(rows: list[Row], name: str) -> bool:
    """Whether lines such as 1,5 are one column, which a comma-separated reading would split in two."""
    data = [row for row in rows if all(map(_is_number, row.cells))]
    pairs = [row for row in data if len(row.cells) == 2]
    if not pairs or not all(
        re.fullmatch(r"[+-]?\d+(,\d+(e[+-]?\d+)?)?", ",".join(row.cells), re.IGNORECASE) for row in data
    ):
        return False
    above = rows[rows.index(data[0]) - 1].cells if rows[0] is not data[0] else []
    if len(above) == 2:
        return False
    if len(pairs) < len(data) or any(re.fullmatch(r"0\d+", row.cells[1]) or row.cells[0] == "-0" for row in pairs):
        return True
    if name in MAY_LOOK_LIKE_DECIMALS and any(row.cells[1] not in ("0", "1") for row in pairs):
        raise ValueError(
            f"line {pairs[0].line}: {','.join(pairs[0].cells)!r} may be two numbers, or one with a decimal comma; "
            "add a header that names both columns, or write decimal points"
        )
    return name in ("discount", "interest", "start", "theta0")


def _sheet(header: Row | None, body: list[Row], name: str, separator: str) -> Sheet:
    width = len(body[0].cells)
    for row in body:
        if len(row.cells) != width:
            raise ValueError(f"line {row.line} has {len(row.cells)} values, but line {body[0].line} has {width}")
    columns = [cell.lower() for cell in header.cells] if header and len(header.cells) in (width, width - 1) else None
    first, labels = [row.cells[0] for row in body], None
    is_list = columns is not None and "next_state" in (normal_name(column) for column in columns)
    named_index = columns is not None and (len(columns) < width or columns[0] in INDEX_NAMES[: 1 if is_list else None])
    if width > 1 and not any(map(_is_number, first)):
        labels = [cell.lower() for cell in first]
    elif width > 1 and named_index and columns and len(columns) == width and not _counts_up(first) and columns[0]:
        raise ValueError(
            f"its column {columns[0]!r} must count the states in order; sort the rows, or remove the column"
        )
    elif not (width > 1 and named_index and (_counts_up(first) or (columns and not columns[0]))):
        _refuse_unnamed_index(name, columns, first, body)
        first = []
    body = [Row(row.line, row.cells[1:]) for row in body] if first else body
    return Sheet(_numbers(body, separator, bool(first)), columns and columns[-len(body[0].cells) :], labels)


def _refuse_unnamed_index(name: str, columns: list[str] | None, first: list[str], body: list[Row]) -> None:
    has_decimals = any("." in cell or "," in cell for row in body for cell in row.cells[1:])
    if name in MAY_LOOK_LIKE_DECIMALS and columns is None and len(first) > 2 and has_decimals and _counts_up(first):
        raise ValueError(
            "its first column counts the rows, and may be an index or data; add a header, with 'state' for an index"
        )


def normal_name(column: str) -> str:
    name = re.sub(r"[\s_.-]+", "_", column.strip().lower())
    synonyms = {"nextstate": "next_state", "next": "next_state", "s'": "next_state", "s": "state", "a": "action"}
    return (synonyms | {"p": "probability", "prob": "probability", "r": "reward", "rewards": "reward"}).get(name, name)


def _numbers(body: list[Row], separator: str, indexed: bool) -> np.ndarray:
    with_commas = [(row.line, cell) for row in body for cell in row.cells if "," in cell]
    if with_commas and (
        any("." in cell for row in body for cell in row.cells)
        or all(_GROUPED.fullmatch(cell) for _, cell in with_commas)
    ):
        line, cell = with_commas[0]
        raise ValueError(f"line {line}: the comma in {cell!r} may mark decimals or thousands; write numbers as 1234.5")
    if separator == ";" and not with_commas:
        dotted = [(row.line, cell) for row in body for cell in row.cells if "." in cell]
        if dotted and all(_GROUPED.fullmatch(cell.replace(".", ",")) for _, cell in dotted):
            raise ValueError(
                f"line {dotted[0][0]}: the point in {dotted[0][1]!r} may mark decimals or thousands; "
                "separate columns with commas"
            )
    values = np.empty((len(body), len(body[0].cells)))
    for index, row in enumerate(body):
        try:
            values[index] = [_value(cell) for cell in row.cells]
        except ValueError:
            column = next(at for at, cell in enumerate(row.cells) if not _is_number(cell))
            raise ValueError(
                f"line {row.line}, column {column + 1 + indexed}: {row.cells[column]!r} is not a number"
            ) from None
    return values


def _value(cell: str) -> float:
    if not _is_number(cell):
        raise ValueError(cell)
    cell = cell.lower().replace(",", ".")
    top, slash, bottom = {"true": "1", "false": "0"}.get(cell, cell).partition("/")
    return float(top) / float(bottom) if slash else float(top[:-1]) / 100 if top.endswith("%") else float(top)

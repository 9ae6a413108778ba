"""What the readers of topologies and traces share: loosely written text, read once."""

import csv
import gc
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import AfterValidator

from netsim.core.content import blaming
from netsim.core.units import Unit

Row = tuple[int, list[str]]  # a line's number and cells

_FAILED_FORMULA = r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|N/A\b)"  # these would pass as comments


def unit_of(dimension: Unit) -> AfterValidator:
    def check(spelling: str) -> str:
        dimension.parse(f"1 {spelling}")
        return spelling

    return AfterValidator(check)


def read_once[T](reader: Callable[[Any], T], source: Any, path: Path) -> T:
    """`reader(source)`, which runs again only if the file has changed."""
    with blaming(path):
        status = path.stat()
        return _cached(reader, source, (status.st_mtime_ns, status.st_ctime_ns, status.st_size))


@lru_cache(maxsize=64)
def _cached(reader: Callable[[Any], Any], source: object, version: object) -> Any:
    collecting = gc.isenabled()
    gc.disable()  # millions of new objects, none of them garbage: collecting doubles the time
    try:
        return reader(source)
    finally:
        (gc.enable if collecting else gc.disable)()


def rows_of(text: str) -> list[Row]:
    """The cells of each line that is not empty or a comment. A dictionary at the end of a line is one cell."""
    text = re.sub(r"\r\n?", "\n", text)
    if failed := re.search(_FAILED_FORMULA, text):
        number = text.count("\n", 0, failed.start()) + 1
        raise ValueError(f"line {number}: {failed[0]!r} is a spreadsheet's error, not a value")
    text = re.sub(r"(?m)^[ \t]*[#%].*|[ \t]#.*", "", text)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if re.search(r"[^\s,;|]", line)]
    if not lines:
        raise ValueError("the file holds no data")
    sample = lines[len(lines) // 2][1].partition("{")[0].strip(" ")
    spaced = re.match(r"\d[\d.]* +\d", sample)
    separator = next((mark for mark in "\t;|," if mark in sample and not spaced), None)
    decimal_comma = separator != "," and re.search(r",(\d\d?|\d{4,})\b|\b0,\d", text) and "." not in text
    rows = []
    for number, line in lines:
        line, brace, rest = (re.sub(r"(?<=\d),(?=\d)", ".", line) if decimal_comma else line).partition("{")
        if '"' in line:
            cells = next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
        else:
            cells = line.split(separator)
        rows.append((number, [cell.strip() for cell in cells] + [brace + rest] * len(brace)))
    return rows


def refuse_title(rows: list[Row]) -> None:
    """For files with no header to search for, where a title would be blamed on the lines below it."""
    first, last = ([cell for cell in rows[end][1] if cell] for end in (0, -1))
    if len(first) == 1 and len(last) > 2 and number_in(first[0]) is None:
        raise ValueError(f"line {rows[0][0]}, {first[0][:60]!r}, looks like a title; start it with #")


def node_name(cell: str) -> str:
    """pandas and NumPy write node 12 as 12.0 in a column of floats."""
    whole, _, fraction = cell.partition(".")
    return whole if whole.isdecimal() and not fraction.strip("0") else cell


def refuse_lookalikes(names: Iterable[str]) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if len(name) > 2 and (other := spellings.setdefault(folded(name), name)) != name:
            raise ValueError(f"{other!a} and {name!a} look like one node; spell them alike, or rename one")


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def number_in(cell: Any) -> float | None:
    try:
        return float(cell)
    except TypeError, ValueError:
        return None

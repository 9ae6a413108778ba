"""The one reader of delimited text. Every refusal names the file, the line and the column."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from netsim.core.arrays import Array, Floats, Ids, Mask
from netsim.core.content import blaming, content_of
from netsim.core.errors import InputError
from netsim.core.settings import unknown

DecimalMark = Literal[".", ","]

HEADER_LINES = 100

_SEPARATORS = ",;\t|"
_MISSING = ("", "nan", "NaN", "n/a", "N/A", "#N/A", "null", "NULL")
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_NUMERAL = r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?"
_MINUS, _SPACES = "\N{MINUS SIGN}", "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_TYPESET = rf"[+{_MINUS}-]?(\d+|[1-9]\d{{0,2}}([{_SPACES}]\d{{3}})+)([.,]\d+)?([eE][+{_MINUS}-]?\d+)?"
# The patterns below take a point or a comma in place of the underscore.
_FRACTION = r"[+-]?\d*_\d+([eE][+-]?\d+)?"
_DOUBTFUL = r"[+-]?[1-9]\d{0,2}_\d{3}"
_GROUPED = r"[+-]?[1-9]\d{0,2}(_\d{3})+([.,]\d*)?"


def read_table(path: Path, expected: Iterable[str], decimal: DecimalMark | None = None) -> Table:
    """The table in a UTF-8 file, gzipped if its name ends in .gz.

    The header is the line that holds most of the `expected` names, which may include alternative spellings:
    a column is missed only when it is asked for. `decimal` settles numbers such as 1,234 where the file does not.
    """
    with blaming(path):
        text = content_of(path).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    if "\0" in text:  # pandas would cut the cell there
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL character; save the file as CSV UTF-8")
    return Table(path, text, {_plain(name) for name in expected}, decimal)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name)).casefold()


def _find_header(lines: list[str], expected: set[str]) -> tuple[int, str]:
    """The index of the header line and its separator."""
    plain = [_plain(line.replace("\t", "\0")).replace("\0", "\t") for line in lines]  # tabs may be separators

    def likeness(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = [cell.strip('"') for cell in plain[candidate[0]].split(candidate[1])]
        return len(expected.intersection(cells)), sum(cell[:1].isalpha() for cell in cells)

    filled = (index for index, line in enumerate(lines) if line.strip())
    return max(((index, mark) for index in filled for mark in _SEPARATORS), key=likeness, default=(0, ","))


def _matching(cells: pa.Array, pattern: str, mark: str = "") -> Mask:
    return np.asarray(pc.match_substring_regex(cells, f"^({pattern.replace('_', f'[{mark}]')})$"))


def _untypeset(cells: pa.Array) -> pa.Array:
    """French and Nordic spreadsheets write a true minus sign, and no-break spaces between thousands."""
    plain = pc.replace_substring_regex(pc.replace_substring(cells, _MINUS, "-"), f"[{_SPACES}]", "")
    return pc.if_else(_matching(cells, _TYPESET), plain, cells)


def _proves(cells: pa.Array, mark: str) -> bool:
    """Whether some cell can only be read with `mark` as the decimal mark."""
    marked = cells.filter(pc.match_substring(cells, mark))
    return any(
        (_matching(part, _FRACTION, mark) & ~_matching(part, _DOUBTFUL, mark)).any()
        for part in (marked[:100], marked[100:])  # the first few nearly always tell
        if len(part)
    )


class Table:
    """The rows under a header, less the empty ones. Names match in any letter case and spacing.

    Columns are Arrow arrays, since a call to pandas for each of thousands of columns would take most of the time.
    """

    def __init__(self, path: Path, text: str, expected: set[str], decimal: DecimalMark | None) -> None:
        self.path, self._decimal = path, decimal
        lines = text.split("\n", HEADER_LINES)
        self._skipped, self._separator = _find_header(lines[:HEADER_LINES], expected)
        # One spare column takes a separator at the end of a row.
        lines[self._skipped] += self._separator
        self._content = "\n".join(lines[self._skipped :]).encode()
        columns = self._parse()
        self._header: list[str] = [cells[0].as_py() for cells in columns]
        self.names = [name for name in self._header if name]
        filled = np.array([np.asarray(pc.binary_length(cells)) > 0 for cells in columns]).T
        kept = filled.any(axis=1)
        kept[0] = False
        if not self.names or not kept.any():
            raise InputError(f"{path} has no rows under a header")
        self._rows = np.flatnonzero(kept)
        self._cells = [cells.take(self._rows) for cells in columns]

        width = max(column for column, name in enumerate(self._header) if name) + 1
        spans_lines = len(filled) < self._content.count(b"\n") + (not self._content.endswith(b"\n"))
        if spans_lines or filled[:, width:].any() or not filled[kept, width - 1].all():
            self._check_rows()
        self._check_summary()

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, name: str) -> bool:
        return _plain(name) in self._columns

    def spelled(self, name: str) -> str:
        """A column's name as the file has it."""
        return self._header[self._find(name)]

    def error(self, row: int, name: str, cause: str) -> InputError:
        """The error for the cell of column `name` at index `row` of the arrays that this table returns."""
        line, _ = next(islice(self._records(), int(self._rows[row]), None))
        return InputError(f"{self.path}, row {line}, column {self.spelled(name)!r}: {cause}")

    def text(self, name: str) -> Array:
        """A column as strings, none of them empty."""
        return self._column(name).to_numpy(zero_copy_only=False)

    def numbers(self, name: str) -> Floats:
        """A column as finite numbers."""
        written = cells = self._column(name)
        decimal = self._decimal or self._infer_decimal(name, cells)
        thousands = "," if decimal == "." else "."
        if self._decimal:
            cells = pc.if_else(_matching(cells, _GROUPED, thousands), pc.replace_substring(cells, thousands, ""), cells)
        if decimal == ",":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        try:
            numbers = np.array(cells.cast(pa.float64()))
            valid = np.isfinite(numbers)
            if valid.all():
                return numbers
        except ValueError:
            valid = _matching(cells, _NUMBER)
        row = int(valid.argmin())
        cause = f"{written[row].as_py()[:60]!r} is not a number"
        if not self._decimal and _matching(written[row : row + 1], _GROUPED, ".,")[0]:
            cause += '; remove the thousands marks, or set decimal = "." or ","'
        raise self.error(row, name, cause)

    def categories(self, name: str) -> tuple[Array, Ids]:
        """A column's distinct values in order, and each row's index among them.

        The values are numbers if most cells are, and then all must be. Otherwise they are strings.
        """
        cells = self._column(name)
        if _matching(cells, _NUMERAL).mean() > 0.5:
            values, codes = np.unique(self.numbers(name), return_inverse=True)
            if np.abs(values).max() < 2**53:  # longer identifiers would merge as floats
                return values, codes
        codes, texts = cells.to_pandas().str.normalize("NFC").factorize(sort=True)
        return texts.to_numpy(object), codes.astype(np.int64)

    def _parse(self) -> list[pa.Array]:
        try:
            frame = pd.read_csv(
                io.BytesIO(self._content),
                sep=self._separator,
                header=None,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,  # in chunks, pandas cuts a long row that starts a chunk
            )
        except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
            self._check_rows()
            raise InputError(f"{self.path} is not a table: {str(error).strip()}") from None
        columns = [pc.utf8_trim_whitespace(pa.chunked_array(cells).combine_chunks()) for _, cells in frame.items()]
        typeset = any(mark.encode() in self._content for mark in _MINUS + _SPACES)
        return list(map(_untypeset, columns)) if typeset else columns

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and cells. pandas tells neither, so this slower pass runs where there is doubt."""
        text = io.StringIO(self._content.decode())
        reader = csv.reader(text, delimiter=self._separator, skipinitialspace=True, strict=strict)
        line = self._skipped + 1
        try:
            for cells in reader:
                yield line, [cell.strip() for cell in cells]
                line = self._skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, row {line}: a quote is not closed, or is misplaced ({error})") from None

    def _check_rows(self) -> None:
        """Refuses stray quotes, which swallow rows, and rows whose cells may have shifted."""
        records = self._records(strict=True)
        _, header = next(records)
        width = max((column + 1 for column, name in enumerate(header) if name), default=0)
        for line, cells in records:
            if len(cells) > len(header) or any(cells[width:]):
                raise InputError(f"{self.path}, row {line}: {len(cells)} cells under a header of {width} names")
            if any(cells) and len(cells) < width:
                raise InputError(
                    f"{self.path}, row {line}, column {header[len(cells)]!r}: "
                    f"the row ends after {len(cells)} of {width} cells"
                )

    def _check_summary(self) -> None:
        """Refuses a last row of totals, which would pass as data where its caption is in an unused column."""
        last = (cells[-1].as_py() for cells in self._cells)
        column, caption = next((column, cell) for column, cell in enumerate(last) if cell)
        if _SUMMARY.fullmatch(caption) and self._cells[column].index(caption).as_py() == len(self) - 1:
            name = self._header[column] or self.names[0]
            raise self.error(len(self) - 1, name, f"{caption!r} looks like a row of totals; remove that row")

    @cached_property
    def _columns(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self._header):
            if name:
                columns.setdefault(_plain(name), []).append(column)
        return columns

    def _find(self, name: str) -> int:
        place = f"{self.path}, row {self._skipped + 1}"
        if name not in self:
            raise InputError(f"{place}: {unknown('column', name, [known[:60] for known in self.names[:100]])}")
        alike = self._columns[_plain(name)]
        found = [column for column in alike if self._header[column] == name] or alike
        if len(found) > 1:
            raise InputError(f"{place}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}")
        return found[0]

    def _column(self, name: str) -> pa.Array:
        cells = self._cells[self._find(name)]
        if (missing := np.asarray(pc.is_in(cells, pa.array(_MISSING, cells.type)))).any():
            cell = cells[row := int(missing.argmax())].as_py()
            raise self.error(row, name, f"{cell!r} marks a missing value" if cell else "the cell is empty")
        return cells

    @cached_property
    def _proven_marks(self) -> set[str]:
        return {mark for mark in ".," if any(_proves(cells, mark) for cells in self._cells)}

    def _infer_decimal(self, name: str, cells: pa.Array) -> str:
        for mark in ".,":
            if _proves(cells, mark):
                return mark
        if not (doubtful := _matching(cells, _DOUBTFUL, ".,")).any():
            return "."
        row = int(doubtful.argmax())
        cell = cells[row].as_py()
        mark = cell[-4]
        # Semicolons come from places where 1.234 is often a thousand and more.
        if (self._proven_marks or ({"."} if self._separator != ";" else set())) == {mark}:
            return mark
        readings = f"{cell.replace(mark, '.')} or {cell.replace(mark, '')}"
        raise self.error(row, name, f'{cell!r} could mean {readings}; set decimal = "." or ","')

"""The one reader of delimited text. Every refusal names the file, the line and the column."""

import csv
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from netsim.core.errors import InputError
from netsim.core.settings import unknown

DecimalMark = Literal[".", ","]

MAX_BYTES = 10**9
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
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a table")
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as CSV UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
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

    def likeness(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = [_plain(cell).strip('"') for cell in lines[candidate[0]].split(candidate[1])]
        return len(expected.intersection(cells)), sum(cell[:1].isalpha() for cell in cells)

    filled = (index for index, line in enumerate(lines) if line.strip())
    return max(((index, mark) for index in filled for mark in _SEPARATORS), key=likeness, default=(0, ","))


def _matching(cells: Any, pattern: str, mark: str = "") -> NDArray[np.bool_]:
    return cells.str.fullmatch(pattern.replace("_", f"[{mark}]")).to_numpy(bool)


def _untypeset(cells: Any) -> Any:
    """French and Nordic spreadsheets write a true minus sign, and no-break spaces between thousands."""
    plain = cells.str.replace(_MINUS, "-", regex=False).str.replace(f"[{_SPACES}]", "", regex=True)
    return cells.mask(_matching(cells, _TYPESET), plain)


def _proves(cells: Any, mark: str) -> bool:
    """Whether some cell can only be read with `mark` as the decimal mark."""
    marked = cells[cells.str.contains(mark, regex=False)]
    return any(
        (_matching(part, _FRACTION, mark) & ~_matching(part, _DOUBTFUL, mark)).any()
        for part in (marked.iloc[:100], marked.iloc[100:])  # the first few nearly always tell
    )


class Table:
    """The rows under a header, less the empty ones. Names match in any letter case and spacing."""

    def __init__(self, path: Path, text: str, expected: set[str], decimal: DecimalMark | None) -> None:
        self.path, self._decimal = path, decimal
        lines = text.split("\n", HEADER_LINES)
        self._skipped, self._separator = _find_header(lines[:HEADER_LINES], expected)
        # One spare column takes a separator at the end of a row.
        lines[self._skipped] += self._separator
        self._content = "\n".join(lines[self._skipped :]).encode()
        cells = self._parse()
        self._header: list[str] = cells.iloc[0].tolist()
        self.names = [name for name in self._header if name]
        filled = (cells != "").to_numpy(bool)
        kept = filled.any(axis=1)
        kept[0] = False
        if not self.names or not kept.any():
            raise InputError(f"{path} has no rows under a header")
        self._cells = cells[kept]

        width = max(column for column, name in enumerate(self._header) if name) + 1
        spans_lines = len(cells) < self._content.count(b"\n") + (not self._content.endswith(b"\n"))
        if spans_lines or filled[:, width:].any() or not filled[kept, width - 1].all():
            self._check_rows()
        self._check_summary()

    def __len__(self) -> int:
        return len(self._cells)

    def __contains__(self, name: str) -> bool:
        return _plain(name) in self._columns

    def spelled(self, name: str) -> str:
        """A column's name as the file has it."""
        return self._header[self._find(name)]

    def error(self, row: int, name: str, cause: str) -> InputError:
        """The error for the cell of column `name` at index `row` of the arrays that this table returns."""
        line, _ = next(islice(self._records(), int(self._cells.index[row]), None))
        return InputError(f"{self.path}, row {line}, column {self.spelled(name)!r}: {cause}")

    def text(self, name: str) -> NDArray[np.object_]:
        """A column as strings, none of them empty."""
        return self._column(name).to_numpy(object)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A column as finite numbers."""
        written = cells = self._column(name)
        decimal = self._decimal or self._infer_decimal(name, cells)
        thousands = "," if decimal == "." else "."
        if self._decimal:
            cells = cells.mask(_matching(cells, _GROUPED, thousands), cells.str.replace(thousands, "", regex=False))
        if decimal == ",":
            cells = cells.str.replace(".", "?", regex=False).str.replace(",", ".", regex=False)
        try:
            numbers = cells.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan, copy=True)
            valid = np.isfinite(numbers)
            if valid.all():
                return numbers
        except ValueError:
            valid = _matching(cells, _NUMBER.replace(r"\d", "[0-9]"))
        row = int(valid.argmin())
        cause = f"{written.iloc[row][:60]!r} is not a number"
        if not self._decimal and _matching(written.iloc[[row]], _GROUPED, ".,")[0]:
            cause += '; remove the thousands marks, or set decimal = "." or ","'
        raise self.error(row, name, cause)

    def categories(self, name: str) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """A column's distinct values in order, and each row's index among them.

        The values are numbers if most cells are, and then all must be. Otherwise they are strings.
        """
        cells = self._column(name)
        if _matching(cells, _NUMERAL).mean() > 0.5:
            values, codes = np.unique(self.numbers(name), return_inverse=True)
            if np.abs(values).max() < 2**53:  # longer identifiers would merge as floats
                return values, codes
        codes, texts = cells.str.normalize("NFC").factorize(sort=True)
        return texts.to_numpy(object), codes.astype(np.int64)

    def _parse(self) -> Any:
        try:
            cells = pd.read_csv(
                io.BytesIO(self._content),
                sep=self._separator,
                header=None,
                dtype="string[pyarrow]",
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,  # in chunks, pandas cuts a long row that starts a chunk
            )
        except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
            self._check_rows()
            raise InputError(f"{self.path} is not a table: {str(error).strip()}") from None
        cells = cells.apply(lambda column: column.str.strip())
        typeset = any(mark.encode() in self._content for mark in _MINUS + _SPACES)
        return cells.apply(_untypeset) if typeset else cells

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
        column, caption = next((column, cell) for column, cell in enumerate(self._cells.iloc[-1]) if cell)
        if _SUMMARY.fullmatch(caption) and (self._cells[column] == caption).sum() == 1:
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

    def _column(self, name: str) -> Any:
        cells = self._cells[self._find(name)]
        if (missing := cells.isin(_MISSING).to_numpy(bool)).any():
            row = int(missing.argmax())
            cause = f"{cells.iloc[row]!r} marks a missing value" if cells.iloc[row] else "the cell is empty"
            raise self.error(row, name, cause)
        return cells

    @cached_property
    def _proven_marks(self) -> set[str]:
        return {mark for mark in ".," if any(_proves(cells, mark) for _, cells in self._cells.items())}

    def _infer_decimal(self, name: str, cells: Any) -> str:
        for mark in ".,":
            if _proves(cells, mark):
                return mark
        if not (doubtful := _matching(cells, _DOUBTFUL, ".,")).any():
            return "."
        row = int(doubtful.argmax())
        cell = cells.iloc[row]
        mark = cell[-4]
        # Semicolons come from places where 1.234 is often a thousand and more.
        if (self._proven_marks or ({"."} if self._separator != ";" else set())) == {mark}:
            return mark
        readings = f"{cell.replace(mark, '.')} or {cell.replace(mark, '')}"
        raise self.error(row, name, f'{cell!r} could mean {readings}; set decimal = "." or ","')

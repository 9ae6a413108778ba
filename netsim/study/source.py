"""Finds and reads a scenario file, and says where in it something is wrong."""

import re
import tomllib
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from netsim.core.errors import InputError
from netsim.core.settings import BACKSLASH, unknown
from netsim.study.folder import SCENARIO
from netsim.study.overrides import Table

MAX_BYTES = 64 * 10**6

_KEY = r"""[\w\-."' \t,]+"""
_TEXT = r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*"""  # strings and comments
_LONG_TEXT = r"(?s:\"{3}.*?\"{3}|'{3}.*?'{3})"
_EXPECTED = {"model_type": "a table", "dict_type": "a table", "int_type": "a whole number", "float_type": "a number"}
_EXPECTED |= {"bool_type": "true or false", "string_type": "text in quotes", "list_type": "a list in brackets"}


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("netsim.scenarios"))).glob("*.toml"))}


def _meant(name: str | Path) -> list[Path]:
    return [Path(f"{name}.toml"), Path(name, SCENARIO)]


@dataclass(frozen=True)
class Source:
    label: str  # as the user named it
    folder: Path  # to which its paths are relative
    text: str = ""
    changed: frozenset[str] = frozenset()  # the dotted keys that `--set` gave

    @classmethod
    def read(cls, name: str | Path) -> Source:
        """A file, or the name of a shipped scenario."""
        path = Path(name).expanduser()
        try:
            if not path.is_file() and str(name).removesuffix(".toml") in shipped():
                path = shipped()[str(name).removesuffix(".toml")]
            elif not path.is_file() and (near := [each for each in _meant(name) if each.is_file()]):
                raise InputError(f"there is no file {name}; did you mean {near[0]}?")
            elif not path.exists() and str(name) == path.stem:
                raise InputError(f"{unknown('scenario', name, shipped())} (there is no such file either)")
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise InputError(f"{name} is over the limit of {MAX_BYTES // 10**6} MB for a scenario")
            return cls(str(name), path.resolve().parent, content.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from None

    def table(self) -> Table:
        try:
            return tomllib.loads(self.text)
        except RecursionError:
            raise InputError(f"{self.label}: tables and lists are nested too deep") from None
        except tomllib.TOMLDecodeError as error:
            line = self.text.split("\n")[error.lineno - 1].strip()[:100]
            raise InputError(f"{self.label}: not valid TOML: {error}{_hint(line)}" + (line and f"\n  {line}")) from None
        except ValueError:  # which int() raises
            raise InputError(f"{self.label}: a number has too many digits") from None

    def at(self, *keys: str) -> str:
        """The file, and the place of the first of these dotted keys that the user wrote."""
        for key in map(_bare, keys):
            if key in map(_bare, self.changed):
                return f"{self.label}, --set"
            if key in self._lines:
                return f"{self.label}, line {self._lines[key]}"
        return self.label

    @cached_property
    def _lines(self) -> dict[str, int]:
        lines: dict[str, int] = {}
        table, opened = "", list[str]()  # the last header, and the keys whose braces or brackets are still open
        text = re.sub(f"({_LONG_TEXT})|{_TEXT}", lambda it: "\n" * it[0].count("\n") if it[1] else it[0], self.text)
        for number, line in enumerate(text.split("\n"), 1):
            name = opened[-1] if opened else table
            if not opened and (header := re.match(rf"\s*\[+({_KEY})\]", line)):
                name = table = _bare(header[1])
            elif key := re.match(rf"({_KEY})=", line):
                name = f"{name}.{_bare(key[1])}".removeprefix(".")
            lines.setdefault(name, number)
            for bracket in re.findall(r"[][{}]", re.sub(_TEXT, "", line)):
                opened = [*opened, name] if bracket in "[{" else opened[:-1]
        return {name: number for name, number in lines.items() if name}


def _bare(key: str) -> str:
    return re.sub(r"[\s\"']", "", key)


def _hint(line: str) -> str:
    """The likely slip in a line that is not TOML."""
    if re.search(r'"[^"]*\\', line):
        return f"; {BACKSLASH}"
    if re.fullmatch(rf"{_KEY}=\s*[^\s\"'\[{{].*[^\W\d].*", line):
        return '; text and quantities go in straight quotes, as in "5 ms"'
    return ""


def explained(error: ValidationError) -> tuple[str, str]:
    """The dotted key that is wrong, and the cause."""
    first: Any = error.errors(include_url=False)[0]
    path = [part for part in first["loc"] if isinstance(part, str) and re.fullmatch(r"[\w-]+", part)]
    key, cause = ".".join(path), first["msg"].removeprefix("Value error, ")
    if mistyped := re.match(r"unknown key '([^']*)'", cause):
        return ".".join([*path, mistyped[1]]), f"{key}: {cause}" if key else cause
    if first["type"] == "missing":
        cause = "this key is required"
    elif first["type"] != "value_error":
        expected = _EXPECTED.get(first["type"])
        cause = f"expected {expected}" if expected else cause.replace("Input should", "must")
        cause += f", got {repr(first['input'])[:80]}"
    if not key and (named := re.match(r"[a-z_]+(\.[a-z_]+)*", cause)):
        return named[0], cause
    return key, f"{key}: {cause}" if key else cause

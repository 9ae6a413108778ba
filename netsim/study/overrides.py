"""How `--set`, arms and sweep points change a scenario's tables."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from netsim.core.errors import InputError
from netsim.core.settings import Choice, ShellText

Table = dict[str, Any]

MAX_DEPTH = 16
_LISTS = ("sweep.", "report.metrics", "plugins")  # which are never text, so that their entries need no quotes
_MEANS_NONE = ("latency_from", "bandwidth_from")  # where "none" is a value of its own
_ALTERNATIVES = {"attack": {"nodes", "share", "ids"}}  # setting one of these unsets the others


def parse_settings(settings: Iterable[str]) -> Table:
    """From `key=value` strings. A value is TOML, or else text without its quotes."""
    changes = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not (equals and text and all(key.split("."))):
            raise InputError(f'--set {setting[:80]!r}: expected key=value, as in "link.latency=20 ms"')
        key, value = key.replace('"', ""), _value(text)
        if key.startswith(_LISTS) and isinstance(value, str) and (bare := re.fullmatch(r"\[([^][{}]+)\]", text)):
            value = [_value(part.strip()) for part in bare[1].split(",") if part.strip()]
        changes[key] = value
    return changes


def _value(text: str) -> Any:
    if re.fullmatch(r"-?\.[0-9]+", text):  # as bc prints it; TOML wants the zero
        return float(text)
    try:
        (value,) = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}").values()
    except ValueError, RecursionError:
        return ShellText(text)
    if hasattr(value, "isoformat"):  # TOML reads a name such as 2024-01-01 as a date
        return ShellText(text)
    return ShellText(value) if isinstance(value, str) else value


def check_depth(value: Any, where: str, depth: int = 0) -> None:
    if isinstance(value, dict | frozendict | list):
        if depth == MAX_DEPTH:
            raise InputError(f"{where}: tables and lists are nested over the limit of {MAX_DEPTH} deep")
        for part in value if isinstance(value, list) else value.values():
            check_depth(part, where, depth + 1)


def nested(table: Mapping[str, Any]) -> Table:
    """With dotted keys opened into tables."""
    result: Table = {}
    for dotted, value in table.items():
        first, *rest = str(dotted).split(".")
        if len(rest) >= MAX_DEPTH:
            raise InputError(f"the key {dotted[:80]!r} has over {MAX_DEPTH} parts")
        value = nested(value) if isinstance(value, dict) else value
        for key in reversed(rest):
            value = {key: value}
        result = merged(result, {first: value})
    return result


def flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merged(base: Table, changes: Table, replace: bool = False) -> Table:
    """A table whose `kind` changes keeps the keys that the new kind also has; with `replace`, none."""
    result = dict(base)
    for key, change in changes.items():
        old, family = base.get(key), Choice.families.get("trust_rule" if key == "rule" else key)
        if family and isinstance(old, dict | str) and not (unset(old) or unset(change)):
            old, change = ({"kind": each} if isinstance(each, str) else each for each in (old, change))
        if isinstance(old, dict) and isinstance(change, dict):
            if "kind" in change and str(change["kind"]).lower() != str(old.get("kind")).lower():
                old = {} if replace and "kind" in old else _shared(old, family, change["kind"])
            if (alternatives := _ALTERNATIVES.get(key, set())) & change.keys():
                old = {name: value for name, value in old.items() if name not in alternatives}
            change = merged(old, change, replace)
        result[key] = change
    return result


def _shared(table: Table, family: type[Choice] | None, kind: Any) -> Table:
    """The keys that carry over to another kind. A file belongs to its kind, and a graph in a file has its own size."""
    if not family:
        return {}
    try:
        known = set(family._choose({"kind": kind})[0].model_fields)
    except ValueError:
        return table
    dropped = {"kind"} | ({"path", "nodes"} if "path" in known and "kind" in table else set())
    unheard_of = table.keys() - {*each.model_fields for each in family.kinds.values()}
    return {key: value for key, value in table.items() if key in known - dropped or key in unheard_of}


def pruned(table: Table) -> Table:
    """Without the keys and tables that are set to "none", which so return to their defaults."""
    kept = {key: part for key, part in table.items() if not unset(part) or (part and key in _MEANS_NONE)}
    return {key: pruned(part) if isinstance(part, dict) else part for key, part in kept.items()}


def unset(value: Any) -> bool:
    value = value.get("kind", "") if isinstance(value, dict) else value
    return value is None or (isinstance(value, str) and value == "none")


def factored(tables: list[Table]) -> tuple[Table, list[Table]]:
    """What the tables share, and the changes that make each of them from it."""
    common: Table = {}
    rests: list[Table] = [dict(table) for table in tables]
    for key, first in tables[0].items():
        parts: list[Table]
        values = [table.get(key) for table in tables]
        if all(value == first for value in values):
            common[key], parts = first, [{}] * len(tables)
        elif all(isinstance(value, dict) and value.get("kind") == first.get("kind") for value in values):
            common[key], parts = factored(values)  # type: ignore[arg-type]
        else:
            continue
        for rest, part in zip(rests, parts, strict=True):
            rest[key] = part
            if not part:
                del rest[key]
    return common, rests

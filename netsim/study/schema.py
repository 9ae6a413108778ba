"""The scenario file, described from the settings: as JSON Schema for editors, and as the reference in the docs."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo
from pydantic.json_schema import models_json_schema

from netsim.core.settings import Choice, Settings, table_in
from netsim.kernel.experiment import Experiment
from netsim.study.catalogue import summary
from netsim.study.overrides import flat
from netsim.study.scenario import Study


def json_schema() -> dict[str, Any]:
    kinds: list[Any] = [*family.kinds.values() for family in Choice.families.values()]
    references, schema = models_json_schema([(model, "validation") for model in [*kinds, Experiment, Study]])
    definitions = schema["$defs"]

    def name_of(model: type) -> str:
        return str(references[model, "validation"]["$ref"]).rpartition("/")[2]

    for family in Choice.families.values():
        known = [references[kind, "validation"] for kind in family.kinds.values()]
        # A plug-in's kind, or a model factory, has keys that only its code knows.
        other = {"type": "object", "required": ["kind"], "properties": {"kind": {"not": {"enum": list(family.kinds)}}}}
        bare = {"type": "string", "examples": list(family.kinds)}
        definitions[family.__name__] = {"description": summary(family), "anyOf": [bare, *known, other]}
    keys = definitions.pop(name_of(Study))["properties"] | definitions.pop(name_of(Experiment))["properties"]
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "netsim scenario", "type": "object"}
    return head | {"properties": keys, "additionalProperties": False, "$defs": definitions}


def reference() -> str:
    """docs/reference.md."""
    lines = [
        "# Scenario reference",
        "",
        "Every key and its default. `make docs` generates this page from the settings.",
    ]
    lines += ["[Scenarios](scenarios.md) explains units, arms and values that differ by node or edge.", ""]
    lines += _keys(Study.model_fields | Experiment.model_fields)
    tables = dict(_tables("", Study)) | dict(_tables("", Experiment))
    for name, table in tables.items():
        lines += [f"## [{name}]", "", summary(table), ""]
        if not issubclass(table, Choice):
            lines += _keys(table.model_fields)
            continue
        shared = {key: field for key, field in table.model_fields.items() if key != "kind"}
        lines += [f"The default kind is `{table.default_kind}`.", "", *_keys(shared)]
        described: dict[str, str] = {}
        for kind, chosen in table.kinds.items():
            own, repeated = {}, dict[str, list[str]]()
            for key, field in chosen.model_fields.items():
                if key != "kind" and key not in shared:
                    first = described.setdefault(_row(key, field), kind)
                    if first == kind:
                        own[key] = field
                    else:
                        repeated.setdefault(first, []).append(f"`{key}`")
            likewise = [f"As in `{first}`: {', '.join(keys)}." for first, keys in repeated.items()]
            if defaults := getattr(chosen, "defaults", None):
                likewise.append(
                    f"It changes these defaults: {', '.join(f'`{k} = {json.dumps(v)}`' for k, v in flat(defaults))}."
                )
            lines += [f"### {name}: {kind}", "", "\n".join([summary(chosen), *likewise]), "", *_keys(own)]
    return "\n".join(lines)


def _tables(prefix: str, model: type[Settings], seen: set[type] | None = None) -> Iterator[tuple[str, type[Settings]]]:
    seen = set() if seen is None else seen
    for owner in (model, *(model.kinds.values() if issubclass(model, Choice) else ())):
        for key, field in owner.model_fields.items():
            if (table := table_in(field.annotation)) and table not in seen:
                seen.add(table)
                yield prefix + key, table
                yield from _tables(f"{prefix}{key}.", table, seen)


def _keys(fields: dict[str, FieldInfo]) -> list[str]:
    rows = [_row(key, field) for key, field in fields.items() if field.description or not table_in(field.annotation)]
    return ["| Key | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def _row(key: str, field: FieldInfo) -> str:
    default = (
        "required"
        if field.is_required()
        else ""
        if field.default in (None, "", [], {})
        else f"`{json.dumps(field.default)}`"
    )
    meaning = " ".join((field.description or "").split()).replace("|", "\\|")
    return f"| `{key}` | {default} | {meaning} |"

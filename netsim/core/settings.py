"""The base of every table in a scenario, and of the tables that are chosen by `kind`."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]

BACKSLASH = "in double quotes a backslash starts an escape, so write a path with /"


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that does not exist, with the nearest one that does."""
    names = sorted(known)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {what} {name!r}; {hint}"


def written(value: object) -> Any:
    """A default in the scenario's own spelling, which validation turns into the field's type."""
    return value


class Settings(BaseModel):
    """An immutable table. The docstring under a field documents that key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
        polymorphic_serialization=True,  # writes the keys of the chosen kind, and not only those of its family
    )

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, table: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        chosen, table = cls._choose(table)
        if chosen is not cls:
            return chosen.model_validate(table, context=info.context)
        if isinstance(table, dict):
            for key in table:
                if key not in cls.model_fields:
                    raise ValueError(unknown("key", key, cls.model_fields))
        return handler(table)

    @classmethod
    def _choose(cls, table: Any) -> tuple[type[Self], Any]:
        return cls, table


class Choice(Settings):
    """A table whose `kind` picks its class.

    `class Topology(Choice, family="topology", default="complete")` starts a family, and a subclass with
    `kind: Literal["ring"] = "ring"` joins it. The first line of its docstring shows in `netsim list`.
    A bare string stands for a table with only that kind.
    """

    families: ClassVar[dict[str, type[Choice]]] = {}
    family: ClassVar[str]
    kinds: ClassVar[dict[str, Any]]
    default_kind: ClassVar[str]

    kind: str

    def __init_subclass__(cls, family: str = "", default: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)
        if family:
            cls.family, cls.kinds, cls.default_kind = family, {}, default
            cls.families[family] = cls
        elif isinstance(kind := vars(cls).get("kind"), str):
            if kind in cls.kinds and cls.kinds[kind].__module__.startswith("netsim."):
                raise ValueError(f"netsim already has the {cls.family} {kind!r}; give {cls.__name__} another kind")
            cls.kinds[kind] = cls

    @classmethod
    def named(cls, kind: str) -> type[Self]:
        """The class that `kind` stands for."""
        if kind not in cls.kinds:
            raise ValueError(unknown(f"{cls.family} kind", kind, cls.kinds))
        return cls.kinds[kind]

    @classmethod
    def _choose(cls, table: Any) -> tuple[type[Self], Any]:
        if isinstance(table, str):
            table = {"kind": table}
        if cls is not cls.families[cls.family] or not isinstance(table, dict):
            return cls, table
        kind = str(table.get("kind", cls.default_kind)).strip()
        kind = kind.lower() if kind.lower() in cls.kinds else kind
        return cls.named(kind), table | {"kind": kind}


def table_in(annotation: Any) -> type[Settings] | None:
    """The table that a field of this type holds, if it holds one."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(table_in, get_args(annotation))), None)


class ShellText(str):
    """Text from the command line, where a path may be relative to the working folder."""


def _locate(path: object, info: ValidationInfo) -> Path:
    if not isinstance(path, str | Path):
        raise ValueError(f"expected a path in quotes, got {path!r}")
    from_shell = isinstance(path, ShellText) and Path(path).exists()
    folder = Path() if from_shell or not info.context else info.context["folder"]
    located: Path = (folder / Path(path).expanduser()).resolve()
    if not located.exists():
        raise ValueError(f"{located} does not exist" + f"; {BACKSLASH}" * (not str(path).isprintable()))
    if info.context:
        info.context.get("located", {})[str(path)] = str(located)
    return located


InputPath = Annotated[Path, PlainValidator(_locate, json_schema_input_type=str), PlainSerializer(str)]
"""An existing file or folder, relative to the scenario file."""

"""Quantities with units. Inside netsim they are floats in seconds, bytes, FLOPs, metres, dB and dBm."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import core_schema

_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*([^\d\s.,_].*)?", re.ASCII)
_UNLIMITED = ("unlimited", "inf", "none")


@dataclass(frozen=True, eq=False)
class Unit:
    """One physical dimension. In `Annotated[float, unit]` it reads and writes strings such as "5 ms"."""

    name: str
    example: str
    scales: dict[str, Decimal]
    written: tuple[str, ...]  # the spellings that netsim writes, largest first
    positive: bool = False
    unlimited: bool = False
    signed: bool = False

    def parse(self, value: object) -> float:
        text = " ".join(str(value).replace("\N{MINUS SIGN}", "-").split())
        if self.unlimited and text.lower() in _UNLIMITED:
            return math.inf
        match = _QUANTITY.fullmatch(text)
        if not match or len(text) > 100:
            raise ValueError(f'{value!r} is not a {self.name}; write it like "{self.example}"')
        number, spelling = Decimal(match[1]), match[2]
        if number < 0 and not self.signed:
            raise ValueError(f"a {self.name} cannot be negative, got {value!r}")
        if not spelling and number:
            raise ValueError(f'{value!r} needs a unit, as in "{self.example}"')
        result = float(number * self._scale(spelling)) if spelling else 0.0
        if self.positive and result == 0:
            raise ValueError(f"a {self.name} must be above zero, got {value!r}")
        if result and not 1e-30 <= abs(result) <= 1e30:
            raise ValueError(f"{value!r} is out of range for a {self.name}")
        return result

    def _scale(self, spelling: str) -> Decimal:
        spelling = spelling.replace(" ", "")
        if spelling in self.scales:
            return self.scales[spelling]
        # Another letter case is fine unless it leaves bits and bytes in doubt.
        meanings = {scale for name, scale in self.scales.items() if name.casefold() == spelling.casefold()}
        if len(meanings) != 1:
            cause = "could mean bits or bytes" if meanings else f"is not a unit of {self.name}"
            raise ValueError(f"{spelling!r} {cause}; use {', '.join(reversed(self.written))}")
        return meanings.pop()

    @lru_cache(maxsize=1024)  # noqa: B019  (units live as long as the program)
    def format(self, value: float, digits: int | None = None) -> str:
        """`value` in its most readable unit: rounded to `digits`, or so that `parse` gives it back exactly."""
        if value == math.inf:
            return "unlimited"
        fitting = (name for name in self.written if (abs(value) or 1) >= float(self.scales[name]))
        spelling = next(fitting, self.written[-1])
        number = Decimal(repr(float(value) + 0.0)) / self.scales[spelling]
        if digits:
            number = Decimal(f"{number:.{digits}g}")
        return f"{number.normalize():f} {spelling}"

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        writer = core_schema.plain_serializer_function_ser_schema(lambda value: self.format(value))
        return core_schema.no_info_plain_validator_function(self.parse, serialization=writer)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, {"const": 0}], "examples": [self.example]}


def _prefixed(scale: str, *names: str) -> dict[str, Decimal]:
    prefixes = {"": 0, "k": 3, "K": 3, "M": 6, "G": 9, "T": 12, "P": 15}
    return {prefix + name: Decimal(scale) * 10**power for prefix, power in prefixes.items() for name in names}


def _spelled(spellings: dict[str, str]) -> dict[str, Decimal]:
    return {name: Decimal(scale) for scale, names in spellings.items() for name in names.split()}


_SECONDS = _spelled(
    {
        "1e-9": "ns",
        "1e-6": "us \N{MICRO SIGN}s",
        "1e-3": "ms msec millisecond milliseconds",
        "1": "s sec second seconds",
        "60": "min minute minutes",
        "3600": "h hour hours",
        "86400": "d day days",
    }
)
_BYTES = (
    _prefixed("1", "B", "byte", "bytes")
    | _prefixed("0.125", "b", "bit", "bits")
    | {f"{prefix}iB": Decimal(1024**power) for power, prefix in enumerate("KMGT", 1)}
)
_RATES = {name + per: scale for name, scale in _BYTES.items() for per in ("/s", "/sec", "ps")}
_RATES |= {name.lower(): scale for name, scale in _prefixed("0.125", "bps").items()}  # "mbps" is always bits
_FLOPS = _prefixed("1", "FLOP/s", "FLOPS", "FLOPS/s")
_METRES = _spelled({"0.01": "cm", "1": "m metre metres meter meters", "1000": "km"})
_METRES_A_SECOND = {"m/s": Decimal(1), "km/h": 1 / Decimal("3.6")}

TIME = Unit("time", "5 ms", _SECONDS, ("s", "ms", "us"))
TIME_LIMIT = Unit("time", "5 ms", _SECONDS, ("s", "ms", "us"), unlimited=True)
SIZE = Unit("size", "1 MB", _BYTES, ("TB", "GB", "MB", "kB", "B"))
RATE = Unit("bandwidth", "8 Mbit/s", _RATES, ("Gbit/s", "Mbit/s", "kbit/s", "bit/s"), positive=True, unlimited=True)
SPEED = Unit("speed", "2 GFLOP/s", _FLOPS, ("TFLOP/s", "GFLOP/s", "MFLOP/s", "FLOP/s"), positive=True, unlimited=True)
DISTANCE = Unit("distance", "100 m", _METRES, ("km", "m"))
COORDINATE = Unit("distance", "100 m", _METRES, ("km", "m"), signed=True)
VELOCITY = Unit("speed", "2 m/s", _METRES_A_SECOND, ("m/s",), positive=True)
POWER = Unit("power", "-60 dBm", {"dBm": Decimal(1)}, ("dBm",), signed=True)
DECIBELS = Unit("level difference", "6 dB", {"dB": Decimal(1)}, ("dB",))

Time = Annotated[float, TIME]
TimeLimit = Annotated[float, TIME_LIMIT]
Size = Annotated[float, SIZE]
Rate = Annotated[float, RATE]
Speed = Annotated[float, SPEED]
Distance = Annotated[float, DISTANCE]
Coordinate = Annotated[float, COORDINATE]
Velocity = Annotated[float, VELOCITY]
Power = Annotated[float, POWER]
Decibels = Annotated[float, DECIBELS]

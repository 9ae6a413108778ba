"""The networks that nodes train: the `[model]` table."""

import copy
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from inspect import signature
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator
lazy import torch

from netsim.core.errors import InputError
from netsim.core.settings import Choice

Shape = tuple[int, ...]
Width = Annotated[int, Field(ge=1, le=2**16)]

_MOST_WEIGHTS = 10**9


class Model(Choice, family="model", default="mlp"):
    """The network that nodes train: a built-in kind, or "package.module:factory" for your own."""

    @classmethod
    def named(cls, kind: str) -> type[Any]:
        if re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", kind) and ".py:" not in kind:
            return Factory
        if re.search(r"[:./]", kind):
            raise ValueError(f'{kind!r} names no factory; write "package.module:factory", with no folder and no .py')
        return super().named(kind)

    @classmethod
    def _choose(cls, table: Any) -> tuple[type[Self], Any]:
        return super()._choose({"kind": "python", "source": table} if callable(table) else table)

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        """A new module that maps `[row, *input_shape]` to logits `[row, classes]`."""
        raise NotImplementedError

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Reports a failure in the model's own code as bad input."""
        try:
            yield
        except Exception as error:
            raise InputError(f"model.kind: {self.kind!r} {what}: {type(error).__name__}: {error}") from error

    def _call(self, factory: Any, input_shape: Shape, classes: int) -> torch.nn.Module:
        try:
            with suppress(ValueError):  # some built-in functions have no signature
                signature(factory).bind_partial(input_shape, classes)
        except TypeError:  # torchvision's builders would take the two for `weights` and `progress`, and download
            raise InputError(
                f"model.kind: {self.kind!r} does not take (input_shape, classes); "
                "write a function that does, and that returns the module"
            ) from None
        with self.blamed(f"failed when called with ({input_shape}, {classes})"):
            module = factory(input_shape, classes)
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"model.kind: {self.kind!r} returned a {type(module).__name__}, not a torch.nn.Module")
        return module


class Logistic(Model):
    """Multinomial logistic regression."""

    kind: Literal["logistic"] = "logistic"

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(math.prod(input_shape), classes))


class Mlp(Model):
    """Fully connected layers with ReLU between them."""

    kind: Literal["mlp"] = "mlp"
    hidden: list[Width] = Field([64], max_length=1000)
    """The width of each hidden layer."""

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        widths = [math.prod(input_shape), *self.hidden, classes]
        if (weights := sum(math.prod(pair) for pair in pairwise(widths))) > _MOST_WEIGHTS:
            raise InputError(f"model.hidden: {weights:,} weights are more than the limit of {_MOST_WEIGHTS:,}")
        layers: list[torch.nn.Module] = [torch.nn.Flatten()]
        for inputs, outputs in pairwise(widths):
            layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
        return torch.nn.Sequential(*layers[:-1])


class Cnn(Model):
    """3x3 convolutions to 16 and 32 channels, each with ReLU and 2x2 max pooling, then a linear layer."""

    kind: Literal["cnn"] = "cnn"

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        nn = torch.nn
        channels, height, width = _image(self.kind, input_shape, least=4)
        return nn.Sequential(
            nn.Conv2d(channels, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32 * (height // 4) * (width // 4), classes),
        )


class FedgieCnn(Model):
    """FedGIE's network: 3x3 convolutions to 32 and 64 channels, a 1x1 convolution to the classes, a global average."""

    kind: Literal["fedgie_cnn"] = "fedgie_cnn"

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        nn = torch.nn
        channels, _, _ = _image(self.kind, input_shape, least=1)
        return nn.Sequential(
            nn.Conv2d(channels, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, classes, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )


class QoeNet(Model):
    """The QoE study's network: one hidden layer with ReLU, dropout and batch normalisation."""

    kind: Literal["qoe_net"] = "qoe_net"
    width: Width = 16
    """The number of hidden units."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """The share of hidden units that each training sample drops."""

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        nn = torch.nn
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(input_shape), self.width),
            nn.ReLU(),
            nn.Dropout(self.dropout),
            nn.BatchNorm1d(self.width),
            nn.Linear(self.width, classes),
        )


class Factory(Model):
    """The module that the user's `factory(input_shape, classes)` returns."""

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        folder = str(Path.cwd())
        sys.path.append(folder)  # last, so that a stray file there shadows no installed package
        try:
            with self.blamed("is sought among installed modules and in the current folder, but cannot be imported"):
                factory = resolve_name(self.kind)
            return self._call(factory, input_shape, classes)
        finally:
            sys.path.remove(folder)


def _live(source: object) -> object:
    if not callable(source):
        raise ValueError(
            f"{source!r} is no module or factory; pass the object through the Python API, "
            'or write kind = "package.module:factory"'
        )
    return source


def _describe(source: Any) -> str:
    named = source if hasattr(source, "__qualname__") else type(source)
    return f"{named.__module__}.{named.__qualname__}"


class Python(Model):
    """A torch module or a factory, passed through the Python API."""

    kind: Literal["python"] = "python"
    source: Annotated[
        Any, PlainValidator(_live, json_schema_input_type=str), PlainSerializer(_describe, when_used="json")
    ]
    """A module, whose weights start every repetition, or `factory(input_shape, classes)`. Files record its name."""

    def build(self, input_shape: Shape, classes: int) -> torch.nn.Module:
        if not isinstance(self.source, torch.nn.Module):
            return self._call(self.source, input_shape, classes)
        with self.blamed("cannot be copied"):
            return copy.deepcopy(self.source)


def _image(kind: str, shape: Shape, least: int) -> Shape:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise InputError(
            f"model.kind: {kind!r} needs images of at least {least}x{least} pixels, but a sample has shape {shape}; "
            'try "mlp"'
        )
    return shape

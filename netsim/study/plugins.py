"""A user's own kinds, in Python files that a scenario lists under `plugins`."""

import sys
import traceback
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from netsim.core.errors import InputError
from netsim.core.settings import Choice

PREFIX = "netsim_plugin_"


@dataclass(frozen=True)
class Plugin:
    """The code travels with the work, so workers need no copy of the file."""

    path: Path
    code: bytes

    @classmethod
    def read(cls, path: Path) -> Plugin:
        if path.suffix != ".py" or not path.is_file():
            raise InputError(f"plugins: {path} is not a Python file")
        return cls(path, path.read_bytes())

    @cached_property
    def module(self) -> str:
        return PREFIX + blake2b(self.code, digest_size=8).hexdigest()

    def activate(self) -> None:
        """Runs the file once, and makes its kinds the ones that their names stand for."""
        module = sys.modules.get(self.module) or self._run()
        for each in vars(module).values():
            if isinstance(each, type) and issubclass(each, Choice) and each.__module__ == self.module:
                kind = each.model_fields["kind"].default
                if isinstance(kind, str) and kind in each.kinds and "kind" in each.__annotations__:
                    each.kinds[kind] = each

    def _run(self) -> ModuleType:
        module = sys.modules[self.module] = ModuleType(self.module)
        module.__file__ = str(self.path)
        try:
            exec(compile(decode_source(self.code), self.path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[self.module]
            raise InputError(f"the plug-in {self.path} cannot be loaded: {blame(error)}") from error
        return module


def blame(error: BaseException) -> str:
    """An unforeseen failure in one line, with its place in the user's code if it has one."""
    while error.__cause__ and type(error.__cause__) is type(error):  # SimPy raises a copy
        error = error.__cause__
    frames = list(traceback.extract_tb(error.__traceback__))
    libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix)
    frames = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"

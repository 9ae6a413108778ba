"""A user's own kinds, in Python files that a scenario lists under `plugins`."""

import sys
import traceback
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

from netsim.core.errors import InputError
from netsim.core.settings import Choice

PREFIX = "netsim_plugin_"

_kinds: dict[str, list[type[Choice]]] = {}  # by the module of each plug-in that has run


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
        if self.module not in _kinds:
            _kinds[self.module] = self._run()
        for each in _kinds[self.module]:
            each.kinds[each.model_fields["kind"].default] = each

    def _run(self) -> list[type[Choice]]:
        if "" not in sys.path:  # the current folder: last, to shadow nothing, and for good, since imports may be lazy
            sys.path.append("")
        loader = _Loader(self)
        spec = ModuleSpec(self.module, loader, origin=str(self.path))
        spec.has_location = True
        module = sys.modules[self.module] = module_from_spec(spec)
        try:
            loader.exec_module(module)
            known = [*family.kinds.values() for family in Choice.families.values()]
            own = [each for each in known if each.__module__ == self.module]
            for each in own:
                each.model_rebuild()  # which refuses a key whose type is undefined, or is none that pydantic knows
        except (Exception, SystemExit) as error:
            del sys.modules[self.module]
            cause = blame(error, own_only=True)
            cause += "; a module must be installed, or in the current folder" * isinstance(error, ModuleNotFoundError)
            raise InputError(f"the plug-in {self.path} cannot be loaded: {cause}") from error
        return own


@dataclass
class _Loader(SourceLoader):
    plugin: Plugin

    def get_filename(self, fullname: str) -> str:
        return str(self.plugin.path)

    def get_data(self, path: str) -> bytes:
        return self.plugin.code


def blame(error: BaseException, own_only: bool = False) -> str:
    """An unforeseen failure in one line, with its place in the user's code, or else in a library's."""
    while type(cause := error.__cause__) is type(error) and str(cause) == str(error):  # SimPy raises a copy
        error = cause
    frames = list(traceback.extract_tb(error.__traceback__))
    libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<frozen ")
    frames = [frame for frame in frames if not frame.filename.startswith(libraries)] or ([] if own_only else frames)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"

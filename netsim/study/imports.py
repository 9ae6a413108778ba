"""The user's own modules that some code imports, directly or not, found without running any of them."""

import dis
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def imported_by(code: CodeType | bytes, package: str | None = None) -> Iterator[str]:
    """The names that import statements give, also within functions. Some may be attributes, and no modules."""
    if isinstance(code, bytes):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):  # its import will complain
            code = compile(code, "", "exec", dont_inherit=True)
    if not isinstance(code, CodeType):
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield (name := resolve_name("." * level.argval + step.argval, package))
                yield from (f"{name}.{member}" for member in members.argval or ())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imported_by(constant, package)


def local_files(modules: Iterable[str]) -> dict[str, Path]:
    """By name, the files of these modules and of all that they import, apart from netsim and installed packages."""
    found: dict[str, Path] = {}
    waiting, seen = list(modules), {"", "__main__"}
    while waiting:
        if (name := waiting.pop()) in seen or name.partition(".")[0] == "netsim":
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if (spec := _spec(name)) and (path := _file(spec)) and not _is_installed(path):
            found[name] = path
            package = name if spec.submodule_search_locations else name.rpartition(".")[0]
            waiting += imported_by(path.read_bytes(), package) if path.suffix == ".py" else ()
    return found


def package_files(module: str) -> dict[str, Path]:
    """By name, the file of a module, or all files of the package that it belongs to."""
    spec = _spec(top := module.partition(".")[0])
    found = {top: path} if spec and (path := _file(spec)) else {}
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        for path in folder.rglob("*.py"):
            found[".".join([top, *path.relative_to(folder).with_suffix("").parts]).removesuffix(".__init__")] = path
    return found


def _file(spec: ModuleSpec) -> Path | None:
    return path if spec.has_location and (path := Path(str(spec.origin))).is_file() else None


def _is_installed(path: Path) -> bool:
    return path.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _spec(name: str) -> ModuleSpec | None:
    """Where Python has found a module, or would find it. As for a model factory, the current folder comes last."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, last = name.rpartition(".")
    if not parent:
        return find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])
    package = _spec(parent)  # find_spec would import it
    return package and PathFinder.find_spec(last, list(package.submodule_search_locations or ()))

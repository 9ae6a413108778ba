"""What a stored result depends on, as one digest, so that a stale one is never reused."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from hashlib import blake2b, file_digest
from pathlib import Path
from typing import Any

import netsim
from netsim.core.settings import Settings
from netsim.kernel.experiment import Experiment
from netsim.learning.data import Dataset
from netsim.learning.models import Factory, Python
from netsim.study.imports import imported_by, local_files, package_files
from netsim.study.plugins import PREFIX, Plugin
lazy from netsim.study.fingerprint import fingerprint

# By module: its spec, which a reload renews, and its file's digest when it was imported, or last seen before that.
_imported: dict[tuple[str, Path], tuple[object, bytes]] = {}


def digest(*parts: bytes) -> str:
    return blake2b(b"".join(blake2b(part).digest() for part in parts), digest_size=12).hexdigest()


@cache
def release() -> str:
    """netsim's version, and the code that computes and packs results, which a checkout can change by itself."""
    packages = ("byzantine", "core", "kernel", "learning", "network", "protocols")
    sources = [*sorted((Path(netsim.__file__).parent / name).rglob("*.py")) for name in packages]
    sources.append(Path(__file__).with_name("parts.py"))
    return f"{netsim.__version__}+{digest(*(path.read_bytes() for path in sources))}"


class Identities:
    """Those of one job, which reads each piece of the user's code once."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        codes = [plugin.code for plugin in plugins]
        self._plugins = digest(*codes, _sources({}, (*imported_by(code) for code in codes)))
        self._objects: dict[int, tuple[object, bytes]] = {}  # holding an object keeps its id from reuse
        self._package = cache(lambda name: _sources(package_files(name)))

    def of(self, experiment: Experiment, settings: dict[str, str], *options: object) -> str:
        """It leaves out the number of repetitions, which changes none of them."""
        described = repr([release(), self._plugins, settings | {"repetitions": ""}, options])
        return digest(described.encode(), *self._outside(experiment))

    def _outside(self, value: Any) -> Iterator[bytes]:
        """The files and the code that settings only name."""
        if isinstance(value, Path):
            yield from map(_content, sorted(value.rglob("*")) if value.is_dir() else [value])
        elif isinstance(value, list) and value and isinstance(value[0], Path | Settings):
            for part in value:
                yield from self._outside(part)
        elif isinstance(value, Settings):
            if not type(value).__module__.startswith(("netsim.", PREFIX)):
                yield self._object(type(value))
            if isinstance(value, Factory):
                yield self._package(value.kind.partition(":")[0])
            elif isinstance(value, Python):
                yield self._object(value.source)
            for part in value.files() if isinstance(value, Dataset) else vars(value).values():
                yield from self._outside(part)

    def _object(self, thing: object) -> bytes:
        if id(thing) not in self._objects:
            content, modules, imports = fingerprint(thing)
            self._objects[id(thing)] = thing, content + _sources(modules, imports)
        return self._objects[id(thing)][1]


def _content(path: Path) -> bytes:
    status = path.stat() if path.is_file() else None
    return _hashed(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if status else b""


@lru_cache(maxsize=1024)
def _hashed(path: Path, *status: int) -> bytes:
    with path.open("rb") as file:
        return file_digest(file, "sha256").digest()


def _sources(modules: dict[str, Path], imports: Iterable[str] = ()) -> bytes:
    """Stands for these files, and for the user's modules that they or `imports` lead to."""
    modules = modules | local_files([*modules, *imports])
    return digest(*(_source(name, path) for name, path in sorted(modules.items()))).encode()


def _source(module: str, path: Path) -> bytes:
    """Python goes on running a module as it imported it, so results must not pass for those of the edited file."""
    content = _content(path)
    spec = getattr(sys.modules.get(module), "__spec__", None)
    known, loaded = _imported.get((module, path), (None, content))
    if spec is None or (known and known is not spec):  # not imported yet, or reloaded
        loaded = content
    _imported[module, path] = spec, loaded
    if loaded == content:
        return content
    warnings.warn(f"{path} has changed, but Python still runs it as it was; reload it, or restart", stacklevel=1)
    return loaded + content

"""The folder of a run or a sweep: its names, and who may write to it."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import Any

lazy from filelock import FileLock, Timeout

from netsim.core import files
from netsim.core.errors import InputError, RunError

FORMAT = 1
RUNS = Path("results", "runs")
SUMMARY, SCENARIO, OPTIONS, PARTS = "summary.json", "scenario.toml", "options.json", "parts"
REPORT = "report.html"
TABLES = ("metrics", "rounds", "nodes", "links", "trust", "pairs")

_WRITTEN = (SUMMARY, SCENARIO, OPTIONS, PARTS, REPORT, "figures", "tables", "weights", "traces", "inputs", "earlier")
_MANIFEST = "figures/.written.json"  # so that the next report removes these files, and none of the user's
_DEVICES = r"con|prn|aux|nul|com\d|lpt\d"  # which Windows reserves


def slug(name: str) -> str:
    """A file name for any text. Different texts get different names, also where letter case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name) and not re.fullmatch(_DEVICES, name):
        return name
    stem = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:40]
    return f"{stem or 'x'}_{blake2b(name.encode(errors='replace'), digest_size=4).hexdigest()}"


def read_json(path: Path) -> dict[str, Any]:
    """A file of a result folder, in a format that this release knows."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError, LookupError, TypeError, RecursionError:
        raise InputError(f"{path} is damaged, or was not written by netsim") from None
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this netsim reads up to format {FORMAT}; upgrade netsim")
    return dict(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    files.write(path, json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False) + "\n")


def check(folder: Path, command: str, resuming: bool = False) -> None:
    """Refuses a folder that cannot be written, or whose files a run or sweep would overwrite."""
    try:
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"cannot write to the output folder {folder}: {error.strerror}") from None
    if not (folder / OPTIONS).exists():
        if command == "report" and (folder / _MANIFEST).exists() and not (folder / SUMMARY).exists():
            return  # an earlier comparison
        if taken := [*folder.glob(name) for name in (*_WRITTEN, "*.parquet")]:
            raise InputError(f"{taken[0]} exists and is not from an unfinished run or a sweep; choose another --out")
    elif (holds := read_json(folder / OPTIONS).get("command")) != command:
        raise InputError(f"{folder} holds a {holds}, not a {command}; choose another --out")
    elif command == "run" and not resuming and (folder / SUMMARY).exists():
        raise InputError(f"{folder} holds a finished run, which is never overwritten; choose another --out")


def keep_drawn(folder: Path, written: set[str]) -> None:
    """Removes the figures and tables of the last report, apart from those just `written`."""
    with suppress(OSError, ValueError, TypeError):
        outdated = set(json.loads((folder / _MANIFEST).read_bytes())) - written
        for path in [*folder.glob("figures/*"), *folder.glob("tables/*")]:
            if f"{path.parent.name}/{path.name}" in outdated:
                path.unlink()
    files.write(folder / _MANIFEST, json.dumps(sorted(written)))


def fresh(name: str) -> Path:
    """A new folder for a run."""
    RUNS.mkdir(parents=True, exist_ok=True)
    stem = f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count(1):
        folder = RUNS / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


@contextmanager
def held(folder: Path, tell: Callable[[str], None]) -> Iterator[None]:
    """The sole right to write to a folder. Another writer waits, and a killed one loses its hold."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            tell(f"waiting for another netsim that is writing to {folder}")
            lock.acquire()
        for name in ("", *_WRITTEN):
            for leftover in (folder / name).glob(f".*{files.UNFINISHED}"):
                leftover.unlink()
        yield
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"cannot write to {folder}: {cause}. What had finished is kept, and can be resumed") from None
    finally:
        lock.release(force=True)

"""Files that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex

UNFINISHED = ".unfinished"


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Gives a scratch path, which takes the place of `path` once it is written and, if `durable`, on the disk."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{token_hex(6)}{UNFINISHED}")
    try:
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise


def write(path: Path, content: str | bytes, durable: bool = True) -> None:
    with atomic(path, durable) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)

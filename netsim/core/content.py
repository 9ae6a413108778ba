"""The bytes of a user's data file, and errors that name the file."""

import csv
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from netsim.core.errors import InputError

MAX_BYTES = 10**9


def content_of(path: Path) -> bytes:
    """Unpacked, if the name ends in .gz."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_BYTES // 10**6} MB")
    return content


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns a fault in reading or in parsing the file into an InputError."""
    try:
        yield
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None

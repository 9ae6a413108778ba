"""The standard image sets: where their files are, and how they get there."""

import io
import os
import sys
import tarfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Literal

import numpy as np
lazy from torchvision import datasets

from netsim.core.arrays import Array
from netsim.core.content import blaming, content_of
from netsim.core.errors import InputError
from netsim.core.settings import InputPath
from netsim.learning.data.dataset import Dataset
from netsim.learning.data.formats import read_cifar_binary, read_cifar_python, read_idx
from netsim.learning.data.pool import Loaded


class Digits(Dataset):
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels; needs no download."""

    kind: Literal["digits"] = "digits"

    def load(self) -> Loaded:
        # Reads the file that load_digits reads, without the second that importing scikit-learn takes.
        package = Path(find_spec("sklearn").origin).parent  # type: ignore[union-attr, arg-type]
        table = np.loadtxt(package / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
        return Loaded(table[:, :-1].reshape(-1, 8, 8), table[:, -1], white=16)


class Distributed(Dataset):
    """A data set that torchvision can download."""

    torchvision_name: ClassVar[str]
    subfolders: ClassVar[tuple[str, ...]]
    versions: ClassVar[tuple[tuple[str, ...], ...]]  # each a complete set of files; torchvision gives the first

    path: InputPath | None = None
    """A folder with the distributed files, gzipped or not, or torchvision's root. Without it they are downloaded."""

    def files(self) -> list[Path]:
        if self.path:
            if not self.path.is_dir():
                raise self._error("path must be the folder that holds the files")
            return self._find(self.path)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "netsim" / self.kind
        try:
            return self._find(cache)
        except InputError:
            self._download(cache)
            return self._find(cache)

    def _find(self, root: Path) -> list[Path]:
        """The first complete set of files in or below `root`."""
        fewest_missing = list(self.versions[0])
        for folder in (root / subfolder for subfolder in (*self.subfolders, "")):
            for names in self.versions:
                found = {name: next(filter(Path.is_file, _spellings(folder, name)), None) for name in names}
                if not (missing := [name for name in names if not found[name]]):
                    return list(filter(None, found.values()))
                if len(missing) < len(names):
                    fewest_missing = min(fewest_missing, missing, key=len)
        raise InputError(
            f"{root} lacks {', '.join(fewest_missing)}; "
            f"put the files of {self.kind}, gzipped or not, there or in {root / self.subfolders[0]}"
        )

    def _download(self, cache: Path) -> None:
        try:
            cache.mkdir(parents=True, exist_ok=True)
            # Only whole files enter the cache, whatever interrupts this and however many workers do it.
            with TemporaryDirectory(dir=cache) as scratch, redirect_stdout(sys.stderr):
                getattr(datasets, self.torchvision_name)(scratch, download=True)
                for file in self._find(Path(scratch)):
                    file.replace(cache / file.name)
        except (OSError, RuntimeError, HTTPException) as error:
            raise InputError(
                f"cannot download {self.kind} ({' '.join(str(error).split())}). Put {', '.join(self.versions[0])}, "
                f"gzipped or not, in {cache}, or set data.path to a folder that holds them"
            ) from None


class Mnist(Distributed):
    """MNIST: 70,000 handwritten digits of 28 x 28 pixels."""

    kind: Literal["mnist"] = "mnist"

    torchvision_name = "MNIST"
    subfolders = ("MNIST/raw", "raw")
    versions = (
        ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
    )

    def load(self) -> Loaded:
        arrays = []
        for file, dimensions in zip(self.files(), (3, 1, 3, 1), strict=True):
            with blaming(file):
                arrays.append(read_idx(content_of(file), dimensions))
        return Loaded(arrays[0], arrays[1], arrays[2], arrays[3], classes=10)


class FashionMnist(Mnist):
    """Fashion-MNIST: 70,000 pictures of clothes of 28 x 28 pixels."""

    kind: Literal["fashion_mnist"] = "fashion_mnist"  # type: ignore[assignment]

    torchvision_name = "FashionMNIST"
    subfolders = ("FashionMNIST/raw", "raw")


_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")


class Cifar10(Distributed):
    """CIFAR-10: 60,000 colour pictures of 32 x 32 pixels."""

    kind: Literal["cifar10"] = "cifar10"

    torchvision_name = "CIFAR10"
    subfolders = ("cifar-10-batches-py", "cifar-10-batches-bin")
    versions = (_BATCHES, tuple(f"{name}.bin" for name in _BATCHES), ("cifar-10-python.tar",), ("cifar-10-binary.tar",))

    def load(self) -> Loaded:
        batches: dict[str, tuple[Array, Array]] = {}
        for file in self.files():
            with blaming(file):
                content = content_of(file)
                for name, member in _members(content) if ".tar" in file.name else [(file.name, content)]:
                    read = read_cifar_binary if ".bin" in name else read_cifar_python
                    batches[name.split(".")[0]] = read(member)
        if missing := [name for name in _BATCHES if name not in batches]:
            raise self._error(f"the archive lacks {', '.join(missing)}")
        x, y = (np.concatenate([batches[name][part] for name in _BATCHES[:-1]]) for part in (0, 1))
        return Loaded(x, y, *batches["test_batch"], classes=10)


def _spellings(folder: Path, name: str) -> list[Path]:
    # Unpacking MNIST under the names stored inside its archives gives train-images.idx3-ubyte.
    return [folder / (stem + suffix) for stem in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]


def _members(content: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            for member in archive:
                name = Path(member.name).name
                if member.isfile() and name.removesuffix(".bin") in _BATCHES:
                    yield name, content[member.offset_data : member.offset_data + member.size]
    except tarfile.TarError as error:
        raise ValueError(f"a damaged archive ({error})") from None

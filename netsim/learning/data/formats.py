"""The file formats in which MNIST and CIFAR-10 are distributed. A damaged file raises ValueError."""

import io
import math
import pickle
from typing import Any

import numpy as np

from netsim.core.arrays import Array

_CIFAR_IMAGE = (3, 32, 32)


def read_idx(content: bytes, dimensions: int) -> Array:
    """The array in an IDX file of unsigned bytes."""
    start = 4 + 4 * dimensions
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) < start:
        raise ValueError(f"not an IDX file of {'images' if dimensions > 1 else 'labels'}")
    shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
    if len(content) - start != math.prod(shape):
        raise ValueError(f"its header promises {math.prod(shape):,} bytes, but it holds {len(content) - start:,}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_cifar_binary(content: bytes) -> tuple[Array, Array]:
    """The images and labels in a batch of CIFAR-10's binary version."""
    width = 1 + math.prod(_CIFAR_IMAGE)
    if len(content) % width:
        raise ValueError(f"{len(content):,} bytes are no whole number of records of {width:,} bytes")
    records = np.frombuffer(content, np.uint8).reshape(-1, width)
    return records[:, 1:].reshape(-1, *_CIFAR_IMAGE), records[:, 0]


def read_cifar_python(content: bytes) -> tuple[Array, Array]:
    """The same for its Python version, a pickle. Nothing that the file names is imported or called."""
    try:
        entries = _InertUnpickler(io.BytesIO(content), encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in entries.items()}
        labels = np.fromiter(batch["labels"], np.int64)
        return batch["data"].array().reshape(len(labels), *_CIFAR_IMAGE), labels
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"not a CIFAR-10 batch ({error})") from None


class _Inert:
    """Stands in for the functions that rebuild a NumPy array, and only keeps their arguments."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, parts: tuple[Any, ...]) -> None:
        self.parts = parts

    def array(self) -> Array:
        if len(self.parts) == 5:
            _, shape, _, fortran, pixels = self.parts
        else:  # pickle protocol 5
            pixels, _, shape, order = self.parts
            fortran = order == "F"
        return np.frombuffer(pixels, np.uint8).reshape(shape, order="F" if fortran else "C")


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes under old protocols
            return lambda text, _: text.encode("latin-1")
        if module.startswith("numpy") and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        raise ValueError(f"it refers to {module}.{name}")

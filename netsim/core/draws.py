"""Addressed random draws: a number is a function of its address, never of what was drawn before.

An address is a 64-bit key. `root` makes the first, `fold` descends by whole numbers (round, receiver, sender, ...),
and `uniform`, `normals` and `generator` turn a key into numbers. `fold(key, i)` is output i of SplitMix64 seeded
with `key`. Keys are Python ints or uint64 arrays, and both give the same bits.
"""

from hashlib import blake2b
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = 2**64 - 1


def root(seed: int, repetition: int, purpose: str) -> int:
    """The key under which one repetition draws everything for one purpose."""
    return int.from_bytes(blake2b(f"{seed}/{repetition}/{purpose}".encode(), digest_size=8).digest(), "little")


@overload
def fold(key: int, *parts: int) -> int: ...  # type: ignore[overload-overlap]
@overload
def fold(key: int | Keys, *parts: int | NDArray[Any]) -> Keys: ...
def fold(key: Any, *parts: Any) -> Any:
    """The key at `parts` below `key`. Arrays broadcast."""
    for part in parts:
        if type(part) is not int:
            part = part.astype(np.uint64) if isinstance(part, np.ndarray) else int(part)
        key = key + ((part + 1) * _GAMMA & _MASK)
        if type(key) is int:
            key &= _MASK
            key = (key ^ key >> 30) * _FIRST & _MASK
            key = (key ^ key >> 27) * _SECOND & _MASK
            key ^= key >> 31
        else:  # the same steps in place, which is three times as fast on large arrays
            shifted = key >> 30
            key ^= shifted
            key *= _FIRST
            key ^= np.right_shift(key, 27, out=shifted)
            key *= _SECOND
            key ^= np.right_shift(key, 31, out=shifted)
    return key


def uniform(key: Any) -> Any:
    """A float in [0, 1) for each key."""
    top = key >> 11
    if not isinstance(top, int):
        top = top.view(np.int64).astype(float)  # signed numbers convert faster
    top *= 2.0**-53
    return top


def normals(key: int | Keys, count: int) -> NDArray[np.float32]:
    """`count` standard normals for each key, on a new last axis (Box-Muller; a longer row extends a shorter one)."""
    bits = fold(np.asarray(key, np.uint64)[..., None], np.arange((count + 1) // 2))
    radius = (bits >> 33).astype(np.int32).astype(np.float32)
    radius = np.sqrt(-2 * np.log((radius + 0.5) * 2.0**-31))
    angle = bits.astype(np.int32).astype(np.float32) * (np.pi * 2.0**-31)
    pairs = np.empty((*bits.shape, 2), np.float32)
    np.multiply(radius, np.cos(angle), out=pairs[..., 0])
    np.multiply(radius, np.sin(angle), out=pairs[..., 1])
    return pairs.reshape(*bits.shape[:-1], 2 * bits.shape[-1])[..., :count]


def generator(key: int) -> np.random.Generator:
    """A NumPy generator for the draws that belong to one address as a whole, such as a shuffle."""
    return np.random.Generator(np.random.Philox(key=key))

"""Where tensors live, at what precision, and how much work is stacked at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Barrier
from typing import Any

from numpy.typing import NDArray
lazy import torch

from netsim.core.errors import InputError

_CACHE_BYTES = 8 * 2**20
_LARGE_PRODUCT = 2**21  # multiplications, from which oneDNN repays its setup


def choose_device(name: str) -> torch.device:
    """The device for `--device auto|cpu|cuda`."""
    if name not in ("auto", "cpu", "cuda"):  # with no guess, since the nearest to "gpu" is "cpu"
        raise InputError(f"unknown device {name!r}; choose from auto, cpu, cuda")
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        cause = "torch finds no CUDA GPU" if torch.backends.cuda.is_built() else "this torch was built without CUDA"
        raise InputError(f"--device cuda: {cause}; use --device cpu or auto")
    return torch.device("cpu")


@contextmanager
def full_precision() -> Iterator[None]:
    """Keeps float32 products out of TF32 and bfloat16, and cuDNN repeatable. Restores the user's flags."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    products = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn)
    flags: list[tuple[Any, str, object]] = [(owner, "fp32_precision", "ieee") for owner in products]
    flags += [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in flags]
    try:
        for flag in flags:
            setattr(*flag)
        yield
    finally:
        for flag in before:
            setattr(*flag)


@contextmanager
def seeded(key: int, device: torch.device) -> Iterator[None]:
    """Makes torch's own draws on the CPU and on `device` a function of `key`. Restores its generators."""
    generators = [torch.default_generator]  # torch's fork_rng is too slow to call in each step
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[torch.cuda.device(device).idx])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(key)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def chunk_bytes(device: torch.device) -> int:
    """The working memory of one chunk of stacked work: a share of the cache, or of the GPU's free memory."""
    if device.type != "cuda":
        return _CACHE_BYTES
    free = torch.cuda.mem_get_info(device)[0]
    held = torch.cuda.memory.memory_stats_as_nested_dict(device)  # `memory_reserved` would sort them all
    free += held["reserved_bytes"]["all"]["current"] - held["allocated_bytes"]["all"]["current"]
    # A power of two, so that small changes in free memory change neither the chunks nor the rounding.
    return 1 << max(free // 4, 1).bit_length() - 1


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """`array` on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` for two matrices, outside autograd. On some CPUs oneDNN is thrice as fast as torch's default."""
    if x.is_cpu and x.numel() * len(weight) >= _LARGE_PRODUCT and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return x @ weight.T


def workers(device: torch.device) -> int:
    """How many chunks `device` can work on at a time."""
    return torch.get_num_threads() if device.type == "cpu" else 1


def side_by_side[Chunk, Result](
    work: Callable[[Chunk], Result], chunks: Sequence[Chunk], threads: int
) -> Iterator[Result]:
    """`work` on each chunk, in order, at full precision and outside autograd. Several threads get a core each."""
    _keep_freed_memory()
    work = torch.no_grad()(work)
    with full_precision():
        yield from _pool(threads, os.getpid()).map(work, chunks) if min(threads, len(chunks)) > 1 else map(work, chunks)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Threads in which torch uses one core. They do not survive a fork, so each process has its own."""
    pool, started, default = ThreadPoolExecutor(threads, "netsim"), Barrier(threads), torch.get_num_threads()

    def confine(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes the default, which would undo the next line later
        torch.set_num_threads(1)
        started.wait()

    list(pool.map(confine, range(threads)))
    torch.set_num_threads(default)
    return pool


@cache
def _keep_freed_memory() -> None:
    """glibc keeps freed memory up to twice the largest block it has seen, which spares each step its page faults."""
    torch.empty(31 * 2**20, dtype=torch.uint8)

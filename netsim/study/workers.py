"""Where repetitions are computed: in this process, in a local pool, or on a Dask cluster."""

import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from time import perf_counter, sleep
from typing import Any

lazy import loky
lazy from distributed import Client

from netsim.core.errors import InputError, RunError
from netsim.kernel.batch import Watcher
from netsim.kernel.engines import simulate
from netsim.kernel.journal import seconds_spent
from netsim.learning.device import choose_device
from netsim.study import identity
from netsim.study.parts import packed
from netsim.study.plan import Unit
from netsim.study.plugins import Plugin, blame
from netsim.study.progress import Progress
lazy from netsim.study import pickling

MAX_JOBS = 1024

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_one_at_a_time = threading.Lock()  # torch's generator and precision flags belong to the whole process

Outcome = bytes | InputError | RunError
Compute = Callable[[Iterable[Unit]], Iterator[tuple[Unit, Outcome]]]


def compute(unit: Unit, watch: Watcher = lambda round, metrics: None) -> Outcome:
    """The bytes of a part, or why there is none."""
    try:
        with _one_at_a_time:
            device, start = choose_device(unit.device), perf_counter() - seconds_spent(unit.checkpoint)
            done = simulate(unit.experiment, unit.span, unit.engine, device, unit.timing_only, watch, unit.checkpoint)
            about = {"engine": unit.engine, "device": device.type, "wall_s": perf_counter() - start}
        return packed(done, about)
    except (InputError, RunError) as error:
        return error
    except (Exception, SystemExit) as error:  # a plug-in's sys.exit must not end a sweep as a success
        failure = RunError(blame(error))
        failure.__cause__ = error
        return failure


@contextmanager
def workers(
    jobs: int, scheduler: str | None, plugins: list[Plugin], progress: Progress
) -> Iterator[tuple[Compute, int]]:
    """A function that computes units, in any order, and how many it computes at once."""
    if type(jobs) is not int or not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"--jobs must be from 1 to {MAX_JOBS}, got {jobs!r}")
    if scheduler and jobs > 1:
        raise InputError("give --jobs or --scheduler, not both")
    if not scheduler and jobs == 1:
        yield (lambda units: ((unit, compute(unit, progress.watcher(unit))) for unit in units)), 1
        return
    pool = _Cluster(scheduler, progress) if scheduler else _Processes(jobs)
    try:
        yield (lambda units: _farmed(pool, iter(units), plugins)), pool.width
    finally:
        pool.close()


def _farmed(
    pool: _Processes | _Cluster, units: Iterator[Unit], plugins: list[Plugin]
) -> Iterator[tuple[Unit, Outcome]]:
    running: dict[Future[Outcome], tuple[Unit, int, bool]] = {}
    free, done = deque(range(pool.slots)), list[tuple[Unit, Outcome]]()

    def start(unit: Unit, slot: int, again: bool) -> None:
        try:
            pickled = pickling.dumps(unit)
        except Exception as error:  # an object's own pickling can raise anything
            raise InputError(f"{unit.label}: your model or kind cannot be sent to workers: {error}") from None
        running[pool.submit(slot, _remote, identity.release(), plugins, pickled)] = (unit, slot, again)

    while True:
        while free and (unit := next(units, None)):
            start(unit, free.popleft(), False)
        yield from done  # only now, so that workers are busy while results are stored
        if not running:
            return
        done = []
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            unit, slot, again = running.pop(future)
            try:
                done.append((unit, future.result()))
            except Exception as error:
                if not again:
                    start(unit, slot, True)
                    continue
                cause = (
                    "its worker died twice, perhaps for lack of memory" if isinstance(error, BrokenExecutor) else error
                )
                done.append((unit, RunError(str(cause) or type(error).__name__)))
            free.append(slot)


def _remote(release: str, plugins: list[Plugin], unit: bytes) -> Outcome:
    if release != identity.release():
        return RunError(f"a worker has netsim {identity.release()}, not {release}; install the same on all")
    for plugin in plugins:
        plugin.activate()
    return compute(pickle.loads(unit))


class _Processes:
    """An executor for each worker, so that one that dies takes no other's work with it. They talk over pipes."""

    def __init__(self, jobs: int) -> None:
        self.width = self.slots = jobs
        self._executors: dict[int, Any] = {}

    def submit(self, slot: int, *call: Any) -> Future[Outcome]:
        if slot in self._executors:
            try:
                return self._executors[slot].submit(*call)
            except BrokenExecutor:
                self._executors.pop(slot).shutdown(kill_workers=True)
        threads = dict.fromkeys(_THREAD_LIMITS, str(max(1, loky.cpu_count() // self.width)))
        self._executors[slot] = loky.ProcessPoolExecutor(1, initializer=_serve, initargs=(os.getpid(),), env=threads)
        return self._executors[slot].submit(*call)

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """A local worker leaves Ctrl-C to its parent, and does not outlive it."""

    def follow() -> None:
        while os.getppid() == parent:
            sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()


class _Cluster:
    def __init__(self, address: str, progress: Progress) -> None:
        try:
            self._client = Client(address, timeout=10, set_as_default=False)
        except ImportError:
            raise InputError('--scheduler needs Dask: install netsim with its "cluster" extra') from None
        except (OSError, ValueError) as error:
            raise InputError(f"--scheduler {address}: no Dask scheduler answers there ({error})") from None
        if not (joined := len(self._client.nthreads())):
            progress.tell(f"waiting for a worker to join the Dask scheduler at {address}")
        self._address, self.width = address, max(1, joined)
        self.slots = max(256, 4 * self.width)  # workers may still be joining
        self._executor = self._client.get_executor(pure=False)

    def submit(self, slot: int, *call: Any) -> Future[Outcome]:
        if self._client.status != "running":
            raise RunError(f"lost the Dask scheduler at {self._address}. What had finished is kept, and can be resumed")
        return self._executor.submit(*call)

    def close(self) -> None:
        if self._client.status == "running":
            self._executor.shutdown(wait=False)
        self._client.close()

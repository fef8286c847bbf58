"""Parallel execution of independent tasks: in threads, in local processes, or on a dask cluster."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, Protocol
lazy import multiprocessing
lazy from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
lazy from multiprocessing.connection import Connection
lazy from multiprocessing.context import ForkServerContext, SpawnContext
lazy from multiprocessing.forkserver import ensure_running

lazy import cloudpickle
lazy import dask.threaded
lazy import xarray as xr
lazy from dask.array import from_array
lazy from dask.array.core import slices_from_chunks
lazy from dask.delayed import Delayed
lazy from dask.system import CPU_COUNT
lazy from dask.utils import funcname
lazy from distributed import Client
lazy from distributed.comm import CommClosedError
lazy from threadpoolctl import ThreadpoolController

from smokecal.configs.errors import InputError

MAX_THREADS = 8  # each thread holds a chunk of a grid in memory
BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
CONNECT_TIMEOUT_SECONDS = 30
WORKER_TIMEOUT_SECONDS = 60  # for a cluster that has no workers
POLL_INTERVAL_SECONDS = 0.25

logger = logging.getLogger(__name__)


class ClusterUnavailableError(InputError):
    """The dask scheduler does not answer, or has no workers."""


def set_blas_thread_defaults() -> None:
    """Default BLAS to one thread, because the executors already fill the cores. Call it before importing NumPy."""
    for variable in BLAS_THREAD_VARIABLES:
        os.environ.setdefault(variable, "1")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, as a context manager or a decorator.

    The matrices here are small, and chains, chunks and workers already occupy the cores. A single thread also makes
    seeded results independent of the number of cores.
    """
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import_module("scipy.linalg")  # the controller finds only the libraries that are already loaded
    return ThreadpoolController()


def get_thread_count() -> int:
    """Return the number of threads for this process: dask's `num_workers` or the CPU count, at most MAX_THREADS."""
    return min(dask.config.get("num_workers", None) or CPU_COUNT, MAX_THREADS)


def run_in_threads[Result](*tasks: Callable[[], Result], max_workers: int | None = None) -> list[Result]:
    """Call each task in a thread pool, and return the results in order.

    If a task raises, pending tasks are cancelled and running tasks finish before the exception propagates, so no task
    outlives the files that the caller holds open. `max_workers` defaults to `get_thread_count()`.
    """
    if len(tasks) == 1:
        return [tasks[0]()]
    pool = ThreadPoolExecutor(max_workers or get_thread_count())
    try:
        futures = [pool.submit(copy_context().run, task) for task in tasks]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def map_tiles(
    function: Callable[..., Any], arrays: Mapping[str, xr.DataArray], tile_shape: tuple[int, int], *arguments: Any
) -> list[Delayed]:
    """Return a lazy `function(window, tiles, *arguments)` for each tile, in row-major order.

    `arrays` are in memory or lazy, and end in the dimensions (lat, lon). `tiles` has the NumPy values of each within
    `window`, by the same names. Each of `arguments` is stored in the graph once.
    """
    blocks = {}
    for name, array in arrays.items():
        chunks = (*array.shape[:-2], *tile_shape)
        lazy_array = array.data.rechunk(chunks) if array.chunks else from_array(array.to_numpy(), chunks, name=False)
        blocks[name] = lazy_array.to_delayed(optimize_graph=False).ravel()
    windows = slices_from_chunks(lazy_array.chunks[-2:])
    shared = [wrap_constant(argument) for argument in arguments]
    return [
        dask.delayed(function)(window, {name: tiles[index] for name, tiles in blocks.items()}, *shared)
        for index, window in enumerate(windows)
    ]


def wrap_constant(value: Any) -> Delayed:
    """Return `value` as one node of a graph, so that it is neither hashed nor copied into each task."""
    return dask.delayed(value, name=f"constant-{os.urandom(8).hex()}", traverse=False)


def compute_graph(
    outputs: Sequence[Delayed], write: Callable[[Any], None] = lambda _: None, scheduler: str | None = None
) -> None:
    """Compute `outputs` as one graph, and pass each result to `write`, after which its memory is released.

    Parameters
    ----------
    outputs
        Their tasks must be idempotent, because those of a lost worker run again.
    write
        Called in this process, by one thread at a time and in any order. It must be idempotent too.
    scheduler
        The address of a dask cluster that shares this file system. If it is None, or the cluster is or becomes
        unavailable, the graph runs on this process's threads.
    """
    lock = threading.Lock()
    start_seconds = time.process_time()
    writer_seconds = 0.0

    def write_result(result: Any) -> None:
        nonlocal writer_seconds
        with lock:
            writer_start_seconds = time.thread_time()
            write(result)
            writer_seconds += time.thread_time() - writer_start_seconds

    if scheduler is not None:
        try:
            with _connect_to_cluster(scheduler) as client:
                for result in _compute_on_cluster(client, outputs):
                    write_result(result)
        except ClusterUnavailableError as error:
            logger.warning("Warning: computing the grid on this machine. %s", error)
        else:
            return
    pool = ThreadPoolExecutor(get_thread_count())
    try:
        # A scheduler given by name would make dask import `distributed` to look for a client.
        writes = [dask.delayed(write_result)(output) for output in outputs]
        dask.compute(*writes, scheduler=dask.threaded.get, pool=pool, optimize_graph=False)
    finally:
        pool.shutdown(cancel_futures=True)  # waits, so that no task outlives the files that it writes
    task_seconds = time.process_time() - start_seconds - writer_seconds
    logger.debug("%d outputs took %.2f CPU s in tasks and %.2f in `write`", len(outputs), task_seconds, writer_seconds)


class Executor(Protocol):
    """A parallel `map`. Earlier items start first, and the warnings that a job logs are logged in the caller."""

    def __call__[Result](self, job: Callable[[Any], Result], items: Sequence[Any], /) -> Iterator[Result]: ...


@contextmanager
def create_executor(scheduler: str | None, processes: int = 1, *, preload: Sequence[str] = ()) -> Iterator[Executor]:
    """Yield an `Executor`. Leaving the block stops its local processes, without waiting for their jobs.

    Parameters
    ----------
    scheduler
        The address of a dask cluster that shares this file system, or None to work on this machine.
    processes
        The number of local processes. With 1, jobs run in the calling process.
    preload
        The modules that the jobs need. On Linux, a fork server imports them while the caller prepares the jobs, and the
        processes then start without any import.
    """
    if scheduler is not None:
        with _connect_to_cluster(scheduler) as client:
            yield partial(_map_on_cluster, client)
    elif processes > 1:
        # Not a dask LocalCluster, which would open ports on which any local user could run code.
        context = _start_process_context(preload)
        receiver, sender = context.Pipe(duplex=False)
        initializer = partial(_initialize_worker, receiver, max(CPU_COUNT // processes, 1), gc.get_threshold())
        with ProcessPoolExecutor(processes, context, initializer) as pool, receiver, sender:
            yield partial(_map_in_processes, pool)
    else:
        yield map


class _TaskResult(NamedTuple):
    value: Any
    log_records: list[tuple[int, str]]  # the level and text of each warning

    def unpack(self) -> Any:
        """Log the task's warnings in this process, and return its value."""
        for level, text in self.log_records:
            logger.log(level, "%s", text)
        return self.value


class _WarningCollector(logging.Handler):
    """Collects the warnings of the thread that creates it. A cluster's worker may run several tasks at once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records: list[tuple[int, str]] = []
        self._thread_id = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self.records.append((record.levelno, record.getMessage()))


def _run_task(job: Callable[[Any], Any], item: Any) -> _TaskResult:
    package_logger = logging.getLogger("smokecal")
    collector = _WarningCollector()
    package_logger.addHandler(collector)
    try:
        return _TaskResult(job(item), collector.records)
    finally:
        package_logger.removeHandler(collector)


def _run_serialized_task(serialized_job: bytes, item: Any) -> _TaskResult:
    return _run_task(cloudpickle.loads(serialized_job), item)


def _start_process_context(preload: Sequence[str]) -> SpawnContext | ForkServerContext:
    if not preload or sys.platform != "linux":  # macOS's system libraries may crash after a fork
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    ensure_running()
    return context


def _initialize_worker(parent: Connection, thread_count: int, gc_thresholds: tuple[int, int, int]) -> None:
    def exit_with_parent() -> None:
        parent.poll(None)  # returns when the parent closes its end of the pipe, or dies
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    set_blas_thread_defaults()
    gc.set_threshold(*gc_thresholds)
    dask.config.set(num_workers=thread_count)


def _map_in_processes[Result](
    pool: ProcessPoolExecutor, job: Callable[[Any], Result], items: Sequence[Any]
) -> Iterator[Result]:
    if len(items) < 2:
        yield from map(job, items)
        return
    serialized_job = cloudpickle.dumps(job)  # which, unlike pickle, handles closures
    try:
        futures = deque(pool.submit(_run_serialized_task, serialized_job, item) for item in items)
        for completed in as_completed(futures):
            completed.result()  # raises any task's exception without waiting for earlier tasks
            while futures and futures[0].done():
                yield futures.popleft().result().unpack()
    except BrokenExecutor as error:
        raise OSError("A worker process died, perhaps for lack of memory: try fewer --workers") from error


def _connect_to_cluster(scheduler: str) -> Any:
    try:
        # Not the default scheduler, so that the arrays inside each job stay on the worker that has them.
        return Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except OSError as error:
        raise ClusterUnavailableError(
            f"No dask scheduler answers at {scheduler}. Start it, or remove [dask] scheduler to work on this machine."
        ) from error


def _map_on_cluster[Result](client: Any, job: Callable[[Any], Result], items: Sequence[Any]) -> Iterator[Result]:
    key_prefix = f"{funcname(job)}-{os.urandom(8).hex()}"
    futures = deque(
        client.submit(partial(_run_task, job, item), key=f"{key_prefix}-{index}", priority=-index)
        for index, item in enumerate(items)
    )
    return map(_TaskResult.unpack, _iter_results(client, futures, in_order=True))


def _compute_on_cluster(client: Any, outputs: Sequence[Delayed]) -> Iterator[Any]:
    """Yield the result of each of `outputs` as it completes."""
    # The graph contains the fitted model. Scattering it instead would lose it with the worker that received it.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}):
        futures = deque(client.compute(list(outputs), optimize_graph=False))
    return _iter_results(client, futures, in_order=False)


def _iter_results(client: Any, futures: deque[Any], *, in_order: bool) -> Iterator[Any]:
    """Yield the results of `futures`. Each is removed from the queue, which releases it from the cluster."""
    address = client.scheduler.address
    try:
        while futures:
            future = _wait_on_cluster(client, [futures[0]] if in_order else list(futures))
            futures.remove(future)
            yield future.result()
    except (CancelledError, CommClosedError) as error:
        raise ClusterUnavailableError(f"The dask scheduler at {address} stopped answering. Restart it.") from error


def _wait_on_cluster(client: Any, futures: Sequence[Any]) -> Any:
    """Return the first of `futures` to finish.

    Raises ClusterUnavailableError once the cluster has had no workers for WORKER_TIMEOUT_SECONDS.
    Workers are counted only after submission, because an adaptive cluster starts none before it.
    """
    address = client.scheduler.address
    deadline = None
    while True:
        future = next((future for future in futures if future.done()), futures[0])
        with suppress(TimeoutError):
            future.exception(timeout=POLL_INTERVAL_SECONDS)
            return future
        if client.nthreads():
            deadline = None
        elif deadline is None:
            logger.warning("Warning: the cluster at %s has no workers. Waiting %d s.", address, WORKER_TIMEOUT_SECONDS)
            deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            raise ClusterUnavailableError(
                f"The dask cluster at {address} has no workers. Start some with `dask worker {address}`, "
                "or remove [dask] scheduler to work on this machine."
            )

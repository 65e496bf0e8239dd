"""Threads. Results never depend on how many there are."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numba
from threadpoolctl import ThreadpoolController

MAX_POOL_SIZE = 1024  # threads start on demand, and callers limit how many tasks they submit

thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def count_cores() -> int:
    """Return the number of cores, which follows the CPU affinity, or the variable NUMBA_NUM_THREADS."""
    return numba.config.NUMBA_NUM_THREADS


def count_available_threads() -> int:
    """Return how many threads the current task may use."""
    return thread_limit.get() or count_cores()


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Set the result of `count_available_threads` within the block."""
    token = thread_limit.set(count)
    try:
        yield
    finally:
        thread_limit.reset(token)


def start_task[Result](task: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Run `task` on another thread."""
    return _get_pool(os.getpid()).submit(task, *arguments)


def map_parallel[Result](
    task: Callable[..., Result], arguments: Sequence[tuple], thread_count: int | None = None
) -> list[Result]:
    """Call `task` with each tuple of `arguments`, on the calling thread and up to `thread_count` − 1 others."""
    pending, results = iter(list(enumerate(arguments))), {}

    def run_pending() -> None:
        for index, task_arguments in pending:
            results[index] = task(*task_arguments)

    helper_count = min(thread_count or count_available_threads(), len(arguments)) - 1
    helpers = [start_task(run_pending) for _ in range(helper_count)]
    run_pending()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [results[index] for index in range(len(arguments))]


def use_serial_blas() -> AbstractContextManager:
    """Keep BLAS to one thread. Its others spin for a while after each product, on the cores that ours need."""
    return _find_libraries().limit(limits=1, user_api="blas")


@cache
def _find_libraries() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _get_pool(pid: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(MAX_POOL_SIZE, "pymc_pg")

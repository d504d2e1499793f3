"""Runs tasks on threads, and keeps the calling thread, which Ctrl-C reaches, free for other work."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from threading import Event
from typing import TypeVar

WORKERS = 4
_POLL = 0.5

T = TypeVar("T")
Meanwhile = Callable[[], bool]
"""Does a piece of other work, and returns whether there was any."""


def in_background(tasks: Iterable[Callable[[Event], T]], meanwhile: Meanwhile | None) -> list[T]:
    """The tasks' results. A failure or an interruption sets the event, on which each task must end soon."""
    stop, pool = Event(), ThreadPoolExecutor(WORKERS)
    try:
        futures = [pool.submit(task, stop) for task in tasks]
        pending, busy = set(futures), False
        while pending:
            finished, pending = wait(pending, 0 if busy else _POLL, FIRST_COMPLETED)
            for future in finished:
                future.result()
            busy = bool(pending and meanwhile and meanwhile())
        return [future.result() for future in futures]
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)

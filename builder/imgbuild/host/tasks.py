"""The one pool of worker threads, and the one way to stop work."""

import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# A runner may be given only some of its host's cores.
CORES = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 16)
_POLL = 0.1
IDLE_INTERVAL = 0.5
_stop: ContextVar[Event] = ContextVar("stop")


class Stopped(KeyboardInterrupt):
    """Ends work whose result is no longer wanted."""


def stop_event() -> Event:
    """Return the event that is set when the calling task should end. Outside a task, it never is."""
    return _stop.get(None) or Event()


def check_stopped(stop: Event | None = None) -> None:
    if (stop or stop_event()).is_set():
        raise Stopped


def sleep(seconds: float) -> None:
    """Pause, unless the calling task is stopped first."""
    if stop_event().wait(seconds):
        raise Stopped


def overlapped(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but `work`, which must be brief, runs on another thread while the next item is made."""
    with ThreadPoolExecutor(1) as pool:
        last = None
        for item in items:
            this = pool.submit(work, item)
            if last:
                yield last.result()
            last = this
        if last:
            yield last.result()


def run_tasks(
    work: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    *,
    cancel: Event | None = None,
    while_waiting: Callable[[], bool] | None = None,
    patience: float | None = 0.3,
) -> list[R]:
    """Call `work` on each item, on threads, and return the results in order.

    The first failure, Ctrl-C, `cancel` or the end of the enclosing task stops the others, which then get
    `patience` seconds to end. With None they are waited for, as work that starts containers must be.
    `while_waiting` runs on the calling thread, which Ctrl-C reaches, and returns whether it did anything.
    """
    waiting, stop, cancel = deque(enumerate(items)), Event(), cancel or stop_event()
    count = len(waiting)
    finished: queue.SimpleQueue[tuple[int, R] | BaseException] = queue.SimpleQueue()

    def drain() -> None:
        _stop.set(stop)
        while not stop.is_set():
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                finished.put((position, work(item)))
            except BaseException as error:
                finished.put(error)
                stop.set()

    # Daemon threads, since Python would wait at exit for an executor's, which may be stuck in a read.
    threads = [threading.Thread(target=drain, daemon=True) for _ in range(min(count, workers))]
    results: dict[int, R] = {}
    try:
        for thread in threads:
            thread.start()
        next_turn = time.monotonic() + IDLE_INTERVAL
        while len(results) < count:
            check_stopped(cancel)
            try:
                outcome = finished.get(timeout=_POLL)
            except queue.Empty:
                outcome = None
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome:
                results[outcome[0]] = outcome[1]
            due = outcome is not None or time.monotonic() >= next_turn
            if while_waiting and due and len(results) < count and finished.empty():
                next_turn = 0 if while_waiting() else time.monotonic() + IDLE_INTERVAL
    finally:
        stop.set()
        deadline = time.monotonic() + (patience or 0)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(None if patience is None else max(0, deadline - time.monotonic()))
    return [results[position] for position in range(count)]

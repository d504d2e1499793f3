"""Progress on stderr: live bars on a terminal, plain lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[int], None]

_LOG_INTERVAL = 10.0
_lock = threading.RLock()
_bars: "Progress | None" = None
_listeners: list[Callable[[str], None]] = []
"""One for each step that is running, the innermost last."""
_last_said = 0.0


def format_size(size: float) -> str:
    """Write a size in decimal units, as registries and engines do."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 0), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} B"


def printable(text: str) -> str:
    """Drop the control characters from someone else's text, which a terminal would obey."""
    return "".join(filter(str.isprintable, text))


def say(message: str) -> None:
    global _last_said
    with _lock:
        _last_said = time.monotonic()
        if _bars is not None:
            _bars.console.print(message, markup=False, highlight=False, soft_wrap=True)
        else:
            print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


@contextmanager
def step(title: str, total: int | None = None) -> Iterator[Advance]:
    """Announce a long step. The callable counts bytes towards `total`, from any thread."""
    started = reported = time.monotonic()
    done = 0

    def amount() -> str:
        rate = done / max(time.monotonic() - started, 1e-3)
        of_total = f" of {format_size(total)}" if total else ""
        return f"{format_size(done)}{of_total} at {format_size(rate)}/s"

    def advance(count: int) -> None:
        nonlocal done, reported
        with _lock:
            done += count
            if draw is not None:
                draw(done, amount())
            elif time.monotonic() - reported >= _LOG_INTERVAL:
                reported = time.monotonic()
                say(f"{title}: {amount()}")

    with _bar(title, total) as draw, _listening(title, draw):
        yield advance
    counted = f" ({amount()})" if done else ""
    say(f"{title}: done in {time.monotonic() - started:.1f} s{counted}")


def doing(state: str) -> None:
    """Say what the innermost step is at. It is cheap: a log gets it only when nothing else has been said."""
    with _lock:
        for listener in _listeners[-1:]:
            listener(state)


@contextmanager
def _listening(title: str, draw: Callable[[int, str], None] | None) -> Iterator[None]:
    started, latest, ended = time.monotonic(), "", threading.Event()

    def listener(state: str) -> None:
        nonlocal latest
        if draw is not None:
            draw(0, state)
        elif not latest:
            threading.Thread(target=repeat, daemon=True).start()
        latest = state

    def repeat() -> None:
        while not ended.wait(_LOG_INTERVAL / 10):
            with _lock:
                if not ended.is_set() and time.monotonic() - _last_said >= _LOG_INTERVAL:
                    say(f"{title}: {latest} ({time.monotonic() - started:.0f} s)")

    with _lock:
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            ended.set()
            _listeners.remove(listener)


@contextmanager
def activity(title: str) -> Iterator[Callable[[str], None]]:
    """Announce a long step that counts no bytes. The callable says how far it has got."""
    started, last = time.monotonic(), ""

    def tell(state: str) -> None:
        nonlocal last
        state = printable(state)[:80]
        if draw is not None:
            draw(0, state)
        elif state not in (last, ""):
            say(f"{title}: {state}")
        last = state

    with _bar(title, None) as draw:
        yield tell
    say(f"{title}: done in {time.monotonic() - started:.1f} s")


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[[int, str], None] | None]:
    """Add a row to the display that all running steps share. It is None when stderr is no terminal."""
    global _bars
    if not sys.stderr.isatty():
        say(f"{title} ...")
        yield None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    with _lock:
        if _bars is None:
            _bars = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=24),
                TextColumn("{task.fields[amount]}"),
                TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            _bars.start()
        bars = _bars
        task = bars.add_task(title, total=total, amount="")
    try:
        yield lambda done, amount: bars.update(task, completed=done, amount=amount)
    finally:
        with _lock:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()
                _bars = None

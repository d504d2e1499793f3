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
_running: list["Step"] = []
"""The innermost comes last."""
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


class Step:
    """A long step that is running. Any thread may report on it."""

    def __init__(self, title: str, total: int | None, draw: Callable[[int, str], None] | None) -> None:
        self._title, self._total, self._draw = title, total, draw
        self._started = self._reported = time.monotonic()
        self._done, self._state = 0, ""

    def __call__(self, count: int) -> None:
        """Count bytes towards the total."""
        with _lock:
            self._done += count
            if self._draw:
                self._draw(self._done, self._amount())
            elif time.monotonic() - self._reported >= _LOG_INTERVAL:
                self._reported = time.monotonic()
                say(f"{self._title}: {self._amount()}")

    def tell(self, state: str) -> None:
        """Say how far it has got, in someone else's words. A log gets each change."""
        state = printable(state)[:80]
        if self._draw:
            self._draw(0, state)
        elif state not in (self._state, ""):
            say(f"{self._title}: {state}")
        self._state = state

    def _repeat_when_silent(self) -> None:
        while self in _running:
            time.sleep(_LOG_INTERVAL / 10)
            with _lock:
                if self in _running and time.monotonic() - _last_said >= _LOG_INTERVAL:
                    say(f"{self._title}: {self._state} ({time.monotonic() - self._started:.0f} s)")

    def _amount(self) -> str:
        rate = self._done / max(time.monotonic() - self._started, 1e-3)
        of_total = f" of {format_size(self._total)}" if self._total else ""
        return f"{format_size(self._done)}{of_total} at {format_size(rate)}/s"


@contextmanager
def step(title: str, total: int | None = None) -> Iterator[Step]:
    """Announce a long step, of `total` bytes if it counts any."""
    with _bar(title, total) as draw:
        own = Step(title, total, draw)
        _running.append(own)
        try:
            yield own
        finally:
            with _lock:
                _running.remove(own)
    counted = f" ({own._amount()})" if own._done else ""
    say(f"{title}: done in {time.monotonic() - own._started:.1f} s{counted}")


def doing(state: str) -> None:
    """Say what the innermost step is at. It is cheap: a log gets it only when nothing else has been said."""
    with _lock:
        for innermost in _running[-1:]:
            if innermost._draw:
                innermost._draw(0, state)
            elif not innermost._state:
                threading.Thread(target=innermost._repeat_when_silent, daemon=True).start()
            innermost._state = state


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
                TextColumn("{task.fields[amount]}", markup=False),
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

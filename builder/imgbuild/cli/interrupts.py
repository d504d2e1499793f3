"""Turns Ctrl-C, a cancelled CI job and a closed terminal into a KeyboardInterrupt that is never lost.

Python discards an exception that is raised inside a finaliser, such as that of a file from `tarfile`. The
command would then run on to its end. So an interrupt that is discarded is raised again.
"""

import signal
import weakref
from typing import Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DELAY = 0.01


class _Interrupt(KeyboardInterrupt):
    """Unlike its base, this can be referred to weakly."""


class Interrupts:
    def __init__(self) -> None:
        self.received = 0
        """The signal's number."""
        self._active = True

    def __enter__(self) -> Self:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._interrupt)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(self.received))
        return self

    def __exit__(self, *_: object) -> None:
        self._active = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _interrupt(self, number: int, _: object) -> None:
        self.received = number
        # A local variable would keep the exception alive, through its own traceback.
        raise self._watched(_Interrupt())

    def _watched(self, interrupt: _Interrupt) -> _Interrupt:
        weakref.finalize(interrupt, self._repeat)
        return interrupt

    def _repeat(self) -> None:
        if self._active:
            signal.setitimer(signal.ITIMER_REAL, _DELAY)

"""The command line. Each command parses, calls one function and prints."""

import gc
import io
import os
import signal
import sys
import weakref
from pathlib import Path
from typing import Self

from imgbuild.cli.app import app
from imgbuild.errors import ImgbuildError, SurroundingsError

_INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DELAY = 0.01


def main() -> None:
    # Imports and long lists of files make many objects and little garbage.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with Interrupts() as interrupts:
        try:
            app(prog_name="imgbuild")
        except (SystemExit, KeyboardInterrupt):
            # typer turns the interrupt into a silent exit.
            if not interrupts.received:
                raise
            print("Interrupted. Run the command again to carry on.", file=sys.stderr)
            sys.exit(_INTERRUPTED)
        except OSError as error:
            _fail(explain_os_error(error))
        except ImgbuildError as error:
            _fail(error)
        finally:
            # Collecting every module's objects would delay the exit by a third of a second.
            gc.freeze()


def explain_os_error(error: OSError) -> SurroundingsError:
    # `--help` and `list` do without the cache.
    from imgbuild.host.cache import disk_full, unusable_cache
    from imgbuild.host.files import is_disk_full

    if explained := unusable_cache(error):
        return explained
    if is_disk_full(error):
        return disk_full(Path(os.fsdecode(error.filename)) if error.filename else None)
    where = f" ({error.filename})" if error.filename else ""
    return SurroundingsError(f"{error.strerror or error}{where}", "Fix that, then run the command again.")


def _fail(error: ImgbuildError) -> None:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)


class _Interrupt(KeyboardInterrupt):
    """Unlike its base, this can be referred to weakly."""


class Interrupts:
    """Turns Ctrl-C, a cancelled CI job and a closed terminal into a KeyboardInterrupt that is never lost.

    Python discards an exception that is raised inside a finaliser, such as that of a file from `tarfile`.
    The command would then run on to its end. So an interrupt that is discarded is raised again.
    """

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

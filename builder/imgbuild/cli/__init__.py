"""The command line. Each command parses, calls one function and prints.

Command modules import the rest of imgbuild inside their functions, so that `--help` starts quickly.
"""

import errno
import io
import signal
import sys

from imgbuild.errors import ImgbuildError, SurroundingsError

INTERRUPTED = 130


def main() -> None:
    from imgbuild.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A cancelled CI job must clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="imgbuild")
    except SystemExit as stop:
        if stop.code == INTERRUPTED and isinstance(stop.__context__, KeyboardInterrupt):
            print("Interrupted. Run the command again to carry on.", file=sys.stderr)
        raise
    except OSError as error:
        _fail(explain_os_error(error))
    except ImgbuildError as error:
        _fail(error)


def explain_os_error(error: OSError) -> SurroundingsError:
    where = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SurroundingsError(
            f"the disk is full{where}",
            "Run `imgbuild prune`, or set IMGBUILD_CACHE to a larger disk. The next run carries on.",
        )
    return SurroundingsError(f"{error.strerror or error}{where}", "Mend that, then run the command again.")


def _fail(error: ImgbuildError) -> None:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)

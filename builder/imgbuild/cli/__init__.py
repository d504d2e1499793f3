"""The command line. Each command parses, calls one function and prints.

Command modules import the rest of imgbuild inside their functions, so that `--help` starts quickly.
"""

import gc
import io
import os
import sys
from contextlib import suppress
from pathlib import Path

from imgbuild.cli.interrupts import Interrupts
from imgbuild.errors import ImgbuildError, SurroundingsError

INTERRUPTED = 130


def main() -> None:
    # Imports make many objects and little garbage, and take a tenth longer with Python's own threshold.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with Interrupts() as interrupts:
        try:
            _dispatch(sys.argv[1:])
        except (SystemExit, KeyboardInterrupt):
            # typer turns the interrupt into a silent exit.
            if not interrupts.received:
                raise
            print("Interrupted. Run the command again to carry on.", file=sys.stderr)
            sys.exit(INTERRUPTED)
        except OSError as error:
            _fail(explain_os_error(error))
        except ImgbuildError as error:
            _fail(error)
        finally:
            # Collecting every module's objects would only delay the exit.
            gc.freeze()


def _dispatch(arguments: list[str]) -> None:
    # typer, and the pydantic that it reads options with, take longer to load than `list` takes to run.
    if arguments in (["list"], ["list", "--json"]):
        from imgbuild.cli.output import print_specs

        with suppress(BrokenPipeError):
            print_specs(as_json="--json" in arguments)
    else:
        from imgbuild.cli.app import app

        app(prog_name="imgbuild")


def explain_os_error(error: OSError) -> SurroundingsError:
    from imgbuild.host.cache import disk_full, unusable_cache
    from imgbuild.host.files import is_disk_full

    if explained := unusable_cache(error):
        return explained
    if is_disk_full(error):
        return disk_full(Path(os.fsdecode(error.filename)) if error.filename else None)
    where = f" ({error.filename})" if error.filename else ""
    return SurroundingsError(f"{error.strerror or error}{where}", "Mend that, then run the command again.")


def _fail(error: ImgbuildError) -> None:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)

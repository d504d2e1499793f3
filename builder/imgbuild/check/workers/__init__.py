"""Code that loads libraries, and so may abort or hang. `process.ProcessRunner.worker` starts it."""

from __future__ import annotations

import importlib
import json
import os
import sys

ANSWER = "\nimgbuild-check answer: "


class Fault(Exception):
    """Something is wrong with the stack. Without a remedy, the caller works one out from the message."""

    def __init__(self, message: str, remedy: str = "", cause: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy
        self.cause = cause


def mapped_files() -> list[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = (line.rstrip("\n").split(None, 5)[-1] for line in maps)
        return sorted({path for path in paths if ".so" in path})


def serve(function: str, arguments: str) -> None:
    module, _, name = function.partition(":")
    answer = {"value": None, "error": "", "remedy": ""}
    try:
        answer["value"] = getattr(importlib.import_module(f"{__name__}.{module}"), name)(
            *json.loads(arguments)
        )
    except Fault as fault:
        answer.update(error=str(fault), remedy=fault.remedy, cause=fault.cause)
    except Exception as exception:
        message = str(exception).strip()
        print(message, file=sys.stderr)
        first_line = message.partition("\n")[0][:400]
        answer.update(error=f"{type(exception).__name__}: {first_line}", message=message)
    sys.stderr.flush()
    print(ANSWER + json.dumps({**answer, "mapped": mapped_files()}), flush=True)
    # Without a driver, several frameworks crash in their exit handlers, which is no fault of the stack.
    os._exit(0)

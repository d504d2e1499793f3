"""Describes an exception in other people's code: what it says, where it arose and what it is about."""

from __future__ import annotations

import os
import re
import sys
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any, Iterator

import imgbuild

_OWN_CODE = imgbuild.__path__[0] + os.sep


def causes(error: BaseException | None, *, context: bool = False) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if context else None)


def describe(error: BaseException) -> dict[str, Any]:
    chain = list(causes(error))
    root = chain[-1]
    frames = [frame for it in chain for frame in traceback.extract_tb(it.__traceback__)]
    frames = [
        it
        for it in frames
        if not it.filename.startswith(_OWN_CODE) and "importlib" not in it.filename.split("/")
    ]
    frames = [it for it in frames if not it.filename.startswith("<")]
    message = " ".join(str(root).split())
    last = ["".join(traceback.format_list(frames[-4:])), f"{type(root).__name__}: {str(root).strip()}"]
    print("".join(last), file=sys.__stderr__)
    quoted = re.search(r"(?:module|from|module named) '([\w.]+)'", message)
    line = frames[-1].line or "" if frames else ""
    return {
        "error": f"{type(root).__name__}: {message[:300]}",
        "messages": [f"{type(it).__name__}: {it}"[:20_000] for it in causes(error, context=True)],
        "line": line,
        "frames": [frame.filename for frame in frames],
        "absent": root.name if isinstance(root, ModuleNotFoundError) else None,
        "about": quoted[1] if quoted else _module_used(root, line),
    }


def _module_used(error: BaseException, line: str) -> str | None:
    """Name the other package's module that the failing line uses, as when a function has lost a parameter."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    space = {**frames[-1].f_globals, **frames[-1].f_locals} if frames else {}
    own = str(space.get("__name__")).partition(".")[0]
    used = [getattr(error, "obj", None), *(space.get(word) for word in re.findall(r"\w+", line))]
    for value in used:
        with suppress(Exception):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name.partition(".")[0] != own and "-packages/" in str(sys.modules[name].__file__):
                return name
    return None

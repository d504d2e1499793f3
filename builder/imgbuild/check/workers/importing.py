"""Imports modules as a user's program would, with no network."""

from __future__ import annotations

import errno
import faulthandler
import importlib
import os
import re
import sys
import traceback
from functools import reduce
from types import ModuleType
from typing import Any, Sequence

from imgbuild.check.workers.failures import causes, describe
from imgbuild.check.workers.placeholder import offer_driver

_FEW_LAZY_NAMES = 64
"""Up to this many, each must load. Of more, some are rarely used, and three in four must."""
_MOST_LAZY_NAMES = 512
_LOOPBACK = re.compile(r"localhost|127\..*|::1?|0\.0\.0\.0|")


def load(
    modules: Sequence[str], names: Sequence[str], from_here: bool, driver_users: Sequence[str]
) -> dict[str, Any]:
    """Import modules, and return the files that were loaded and any failure.

    `names` must load from the first module. `from_here` also finds modules in the working folder.
    `driver_users` are binaries that get a placeholder for the driver.
    """
    faulthandler.enable()
    sys.addaudithook(_refuse_network)
    sys.argv[:] = ["-c"]
    sys.path[:0] = [os.getcwd()] if from_here else []
    for path in driver_users:
        offer_driver(path)
    failure, step, name = None, "", ""
    try:
        for name in modules:
            step = f"import {name}"
            module = importlib.import_module(name)
            for attribute in names if name == modules[0] else ():
                step = f"{name}.{attribute}"
                reduce(getattr, attribute.split("."), module)
            lazy = _lazy_names(module)
            errors = [(it, error) for it in lazy if (error := _lazy_error(module, it))]
            if len(errors) > (len(lazy) // 4 if len(lazy) > _FEW_LAZY_NAMES else 0):
                step = f"from {name} import {errors[0][0]}"
                raise errors[0][1]
    except BaseException as error:
        failure = {
            "step": step,
            "module": name,
            "lacks_a_package": _lacks_a_package(error),
            **describe(error),
        }
    spaces = (vars(it) for it in list(sys.modules.values()) if issubclass(type(it), ModuleType))
    files = [space["__file__"] for space in spaces if isinstance(space.get("__file__"), str)]
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    return {"failure": failure, "files": files}


def _refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if isinstance(host, str) and not _LOOPBACK.fullmatch(host) and host != os.uname().nodename:
        raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))


def _lazy_names(module: ModuleType) -> list[str]:
    """List the public names that a module loads on first use, unless there are too many to try."""
    space = getattr(module, "__dict__", {})
    is_lazy = "__getattr__" in space or hasattr(type(module), "__getattr__")
    names = [name for name in space.get("__all__", ()) if isinstance(name, str) and name not in space]
    return names if is_lazy and len(names) <= _MOST_LAZY_NAMES else []


def _lacks_a_package(error: BaseException) -> bool:
    chain = causes(error, context=True)
    return any(isinstance(it, ModuleNotFoundError) and "." not in (it.name or "") for it in chain)


def _lazy_error(module: ModuleType, name: str) -> Exception | None:
    """Load a lazy name. It is no error if it needs an optional package, or if its module turns it down."""
    try:
        getattr(module, name)
    except Exception as error:
        place = traceback.extract_tb(list(causes(error, context=True))[-1].__traceback__)[-1]
        folder = os.path.dirname(getattr(module, "__file__", None) or "")
        deliberate = place.filename.startswith(folder) and (place.line or "").startswith(("raise", "assert"))
        return None if deliberate or _lacks_a_package(error) else error
    return None

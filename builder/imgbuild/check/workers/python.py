"""The workers that run the environment's own Python code: imports, frameworks, compilers and `packaging`."""

from __future__ import annotations

import errno
import faulthandler
import os
import re
import sys
import traceback
from contextlib import suppress
from functools import reduce
from glob import glob
from importlib import import_module
from types import ModuleType
from typing import Any, Iterator, Sequence

import imgbuild
from imgbuild.check.conventions import normalise
from imgbuild.check.frameworks import FRAMEWORKS
from imgbuild.check.packages import installed_packages
from imgbuild.check.workers import Fault, numbers
from imgbuild.check.workers.placeholder import offer_driver

_OWN_CODE = imgbuild.__path__[0] + os.sep
_FEW_LAZY_NAMES = 64
"""Up to this many, each must load. Of more, some are rarely used, and three in four must."""
_MOST_LAZY_NAMES = 512
_FEW_MODULES = 8
"""One in so many of a package's top modules may lack another package."""
_LISTS_BACK_ENDS = re.compile(r"(list|(get_)?available)_(\w+_)?backends")
_LOOPBACK = re.compile(r"localhost|127\..*|::1?|0\.0\.0\.0|")


def import_all(
    modules: Sequence[str], names: Sequence[str], from_here: bool, options: dict[str, Sequence[str]]
) -> dict[str, Any]:
    """Import modules as a program would, with no network. Return the files loaded and any failure.

    `names` must load from the first module. `from_here` also finds modules in the working folder.
    Of the `options`, `driver_users` are binaries that get a placeholder for the driver, and `guarded`
    are modules that go on past what needs one.
    """
    faulthandler.enable()
    sys.addaudithook(_refuse_network)
    sys.argv[:] = ["-c"]
    sys.path[:0] = [os.getcwd()] if from_here else []
    for path in options.get("driver_users", ()):
        offer_driver(path)
    if "guarded" in options:
        import_module(f"{__package__}.skipping").skip_what_needs_a_driver(options["guarded"])
    failures: list[dict[str, Any]] = []
    no_back_end = ""
    for name in modules:
        if failure := _import(name, names if name == modules[0] else ()):
            failures.append(failure)
            # Research code is often a tree of loose modules, of which a few serve some other tool.
            failure["is_rare"] = bool(failure["absent"]) and len(failures) <= len(modules) // _FEW_MODULES
            if not failure["is_rare"]:
                break
        else:
            no_back_end = no_back_end or _no_back_end(sys.modules.get(name))
    failure = failures[-1] if failures else None
    spaces = (vars(it) for it in list(sys.modules.values()) if issubclass(type(it), ModuleType))
    files = [space["__file__"] for space in spaces if isinstance(space.get("__file__"), str)]
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    return {"failure": failure, "files": files, "no_back_end": no_back_end}


def _import(name: str, attributes: Sequence[str]) -> dict[str, Any] | None:
    """Import a module, and load those attributes and its lazy names. Describe any failure."""
    step = f"import {name}"
    try:
        module = import_module(name)
        for attribute in attributes:
            step = f"{name}.{attribute}"
            reduce(getattr, attribute.split("."), module)
        lazy = _lazy_names(module)
        errors = [(it, error) for it in lazy if (error := _lazy_error(module, it))]
        if len(errors) > (len(lazy) // 4 if len(lazy) > _FEW_LAZY_NAMES else 0):
            step = f"from {name} import {errors[0][0]}"
            raise errors[0][1]
    except BaseException as error:
        return {"step": step, "module": name, "lacks_a_package": _lacks_a_package(error), **_describe(error)}
    return None


def _no_back_end(module: Any) -> str:
    """Ask a module that lists its usable back ends, as torchaudio does. Say so if it has none."""
    for name in filter(_LISTS_BACK_ENDS.fullmatch, list(getattr(module, "__dict__", ()))):
        with suppress(Exception):
            if len(getattr(module, name)()) == 0:
                return f"{module.__name__}.{name}() is empty"
    return ""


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
    chain = _causes(error, context=True)
    return any(isinstance(it, ModuleNotFoundError) and "." not in (it.name or "") for it in chain)


def _lazy_error(module: ModuleType, name: str) -> Exception | None:
    """Load a lazy name. It is no error if it needs an optional package, or if its module turns it down."""
    try:
        getattr(module, name)
    except Exception as error:
        place = traceback.extract_tb(list(_causes(error, context=True))[-1].__traceback__)[-1]
        folder = os.path.dirname(getattr(module, "__file__", None) or "")
        deliberate = place.filename.startswith(folder) and (place.line or "").startswith(("raise", "assert"))
        return None if deliberate or _lacks_a_package(error) else error
    return None


def _framework(name: str) -> ModuleType:
    return import_module(f"imgbuild.check.frameworks.{name}")


def load_frameworks(*names: str) -> list[str]:
    """Import the modules of frameworks and compilers, and load the frameworks.

    As in a program, all the imports come first, and the lazy libraries are opened afterwards.
    """
    for name in names:
        import_module(name)
    frameworks = [_framework(name) for name in names if name in (it.name for it in FRAMEWORKS)]
    for framework in frameworks:
        getattr(framework, "prepare", lambda: None)()
    return [framework.load() for framework in frameworks]


def compile_for(name: str, gpu: int) -> dict[str, Any]:
    try:
        return {"failure": None, "compiled": _framework(name).compile_for(gpu)}
    except Fault:
        raise
    except Exception as error:
        failure = _describe(error)
        # With no frame of the package's, the call itself was wrong: this release has another interface.
        if not failure["frames"] and isinstance(error, (TypeError, AttributeError, ImportError)):
            return {"failure": None, "compiled": None}
        return {"failure": {"step": "compiling", **failure}}


def compile_graph() -> dict[str, Any]:
    try:
        return {"failure": None, "refusal": _framework("torch").compile_graph()}
    except Fault:
        raise
    except Exception as error:
        return {"failure": {"step": "torch.compile", **_describe(error)}}


def compute(name: str, device: int | None, work: str = "compute") -> list[str] | None:
    """Run one of a package's trials. If it has back ends, return those that this release offers."""
    result = getattr(_framework(name), work)(device)
    if not isinstance(result, dict):
        numbers.verify(result, device)
        return None
    for back_end, trial in result.items():
        try:
            numbers.verify(trial, device)
        except Fault as fault:
            raise Fault(f"{back_end}: {fault}", fault.remedy, fault.cause) from None
    return list(result)


def _causes(error: BaseException | None, *, context: bool = False) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if context else None)


def _describe(error: BaseException) -> dict[str, Any]:
    """Describe an exception in other people's code: what it says, where it arose and what it is about."""
    chain = list(_causes(error))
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
        "messages": [f"{type(it).__name__}: {it}"[:20_000] for it in _causes(error, context=True)],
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


def unmet() -> list[list[str]] | None:
    """List the package, the name and the range of each unmet requirement. None if it cannot tell."""
    parser = _requirements_module()
    if parser is None:
        return None
    packages = installed_packages()
    versions = {package.name: package.version for package in packages}
    found = []
    for package in packages:
        for line in package.requires:
            # As for pip, a requirement or a version that cannot be parsed says nothing.
            with suppress(ValueError):
                requirement = parser.Requirement(line)
                if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                    continue
                version = versions.get(normalise(requirement.name))
                if version is None or not requirement.specifier.contains(version, prereleases=True):
                    found.append([package.name, normalise(requirement.name), str(requirement.specifier)])
    return found


def _requirements_module() -> Any:
    # An environment that uv made has no pip, but its Python carries one for ensurepip.
    sys.path += glob(f"{os.path.dirname(os.__file__)}/ensurepip/_bundled/pip-*.whl")
    sys.path += glob("/usr/share/python-wheels/pip-*.whl")
    for name in ("pip._vendor.packaging", "packaging"):
        with suppress(ImportError):
            return import_module(f"{name}.requirements")
    return None

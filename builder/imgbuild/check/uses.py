"""Reads from a package's code which programs it starts, and which libraries it opens by name.

The solver reads a wheel or an archive with this, and the probe the installed files. No code is run.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections import Counter, defaultdict
from typing import Collection, Iterable, Iterator, Mapping, NamedTuple

from imgbuild.check.debian import MEDIA, owner_of, unversioned

INTERFACES = {
    "libEGL.so": "egl",
    "libOpenCL.so": "opencl",
    "libvulkan.so": "vulkan",
    "libnvcuvid.so": "video",
    "libnvidia-encode.so": "video",
}
"""The ways to a GPU besides CUDA, by the library that a program opens for each."""

_NOT_RUN = re.compile(
    r"(^|/)(_?tests?|testing|docs?|examples?|benchmarks?|scripts|tools|_?vendor(ed)?|third_?party|externa?l?s?)/"
    r"|(^|/)(_?version(eer)?|setup|conftest|noxfile|test_\w+|\w+_test|collect_env)\.py$"
)
_LAUNCHER = re.compile(
    r"(sub)?process\.(run|call|check_call|check_output|Popen|getoutput|getstatusoutput)|sp\.(run|call|Popen)"
    r"|(\w+\.)?(which|find_executable|check_call|check_output|Popen|create_subprocess_(exec|shell))"
    r"|os\.(system|popen|execvp|execlp)|run|call"
)
_LAUNCHES = ("subprocess", "which(", "os.system", "os.popen", "os.exec", "find_executable")
_OPENS = ("_library", "CDLL", "oadLibrary", "dlopen")
_IMPORT = re.compile(r"(?m)^(?:from +(\.*)([\w.]*) +)?import +(\([^)]*\)|.*)")
_FIRST_WORD = re.compile(r"""["']([A-Za-z][\w+.-]+)["' ]""")
_ASKS_FOR_EGL = ("from OpenGL import EGL", "OpenGL.EGL")
_INSTALLS = re.compile(r"\b(apt|apt-get|brew|choco|conda|dnf|port|yum)\b.* install |\b(apk add|pacman -S) ")
_REQUIRES = re.compile(r"(?i)\b(install|requir|depend|need)")
_ON_MEDIA = re.compile(r"(?i)\b(audio|sound|speech|video|pdf|ocr)")
_ON_JAVA = re.compile(r"(?i)\b(java|jvm|jdk|jre)\b")
_MANY_JARS = 10
_EVERYWHERE = ("libc6", "libgcc-s1", "libstdc++6")
_FOR_A_DESKTOP = re.compile(r"lib(X|xcb|xkb|wayland|decor|g[dt]k|GLX|GLES|OSMesa|pulse|asound|udev|dbus)")
_ADDRESSES = re.compile(r"\S*(://|git@|\.git\b)\S*|\bgit (clone|lfs|submodule|pull|checkout)")

SMALL = 30
"""Up to this many modules, a package has one job, and whatever it starts is worth a word."""
_COMMON = 0.02
"""In a larger one, at least this share of the modules must use something. Less is a rare feature."""


class Use(NamedTuple):
    name: str
    """A program, or a library without its version, as libzbar.so."""
    is_main: bool
    """Whether the package does not do its main job without it."""
    place: str


def is_code(path: str) -> bool:
    """Tell whether a file is a module that runs when the package is used."""
    return path.endswith(".py") and not _NOT_RUN.search(path)


def find_uses(
    name: str,
    about: str,
    modules: Mapping[str, str],
    files: Collection[str],
    opened: Iterable[tuple[str, str]],
) -> list[Use]:
    """List what a package takes from the system.

    Something is for its main job if it is opened on import, or if the package's name or `about`, which is its
    summary and description, names it too. `opened` has the sonames in its binaries, each with the binary.
    """
    places: dict[str, list[str]] = defaultdict(list)
    main = set()
    for program, path in _programs(name, about, modules):
        places[program].append(path)
        is_the_job = len(modules) <= SMALL and _is_for_media(program) and _ON_MEDIA.search(_summary(about))
        main |= {program} if is_the_job or is_advised(program, name, about, in_prose=True) else set()
    # Its main job is done in Java, though a script of its own may be what starts that.
    jars = [path for path in files if path.endswith(".jar") and not _NOT_RUN.search(path)]
    if len(jars) >= _MANY_JARS or (jars and _ON_JAVA.search(_ADDRESSES.sub("", about))):
        places["java"].append(jars[0])
        main.add("java")
    libraries = [(it, path, False) for it, path in opened]
    libraries += [(it, path, early) for path, text in modules.items() for it, early in _libraries(text)]
    imported = _imported(modules) if any(early for *_, early in libraries) else set()
    for soname, path, at_the_top in libraries:
        library, on_import = unversioned(soname), at_the_top and path in imported
        owner = owner_of(library)
        if library in INTERFACES or (owner and owner.package not in _EVERYWHERE):
            places[library].append(path)
            is_main = on_import or library in INTERFACES or is_advised(library, name, about)
            main |= {library} if is_main else set()

    own = {
        re.split(r"[-.]", path.rpartition("/")[2])[0].split("_")[0]
        for path in files
        if not path.endswith(".py")
    }
    if jars and not any(path.endswith("bin/java") for path in files):
        own.discard("java")
    return [
        Use(it, it in main, paths[0])
        for it, paths in sorted(places.items())
        if (it in INTERFACES or re.split(r"[-._]", it)[0] not in own)
        and (it in main or _is_worth_a_word(it, len(set(paths)), len(modules)))
    ]


def is_advised(use: str, name: str, about: str, *, in_prose: bool = False) -> bool:
    """Tell whether a package's name, or what it tells its users to install, names a program or a library."""
    if use.endswith(".so"):
        stem = re.escape(re.sub(r"^lib|[-.\d]*\.so$", "", use))
        # A short name, such as that of libz, would be found anywhere.
        is_telling = len(stem) > 3 or stem.isupper() or stem in name
        pattern = rf"(?i)(\b|lib|py|open){stem}(\b|\d)" if is_telling else rf"lib{stem}\b"
        return re.search(pattern, f"{name}\n{_ADDRESSES.sub('', about)}") is not None
    names = re.compile(rf"(?i)(?<![\w-])({'|'.join(map(re.escape, _names_of(use)))})(?!\w)")
    lines = [line for line in _ADDRESSES.sub("", about).split("\n") if names.search(line)]
    if _wraps(name, use) or any(map(_INSTALLS.search, lines)):
        return True
    # Prose is no guide to the many tools that are called `file`, `less` or `parallel`.
    return (_is_for_media(use) or use == "java") and any(
        it == _summary(about) or (in_prose and _REQUIRES.search(it)) for it in lines
    )


def advice_in(about: str) -> str:
    """Keep the lines of a description that `is_advised` heeds for a program."""
    summary, *lines = about.split("\n")
    return "\n".join([summary, *(it for it in lines if _INSTALLS.search(it) or _REQUIRES.search(it))])


def _summary(about: str) -> str:
    return about.partition("\n")[0]


def _is_for_media(program: str) -> bool:
    owner = owner_of(program)
    return owner is not None and owner.section in MEDIA


def _names_of(program: str) -> set[str]:
    """Go by the package's name, since `convert` or `play` is an everyday word."""
    owner = owner_of(program)
    package = owner.package if owner else program
    names = {package, re.sub(r"-(utils|tools|ocr|ng|bin|cli)$", "", package)}
    return names | ({program} if program in package or package.startswith("default-") else set())


def _wraps(name: str, program: str) -> bool:
    return re.sub(r"^py(thon)?\d?-?|-?py(thon)?\d?$", "", name) in _names_of(program)


def _is_worth_a_word(use: str, users: int, modules: int) -> bool:
    owner = owner_of(use)
    if owner is None or owner.section in ("vcs", "devel") or _FOR_A_DESKTOP.match(use):
        return False
    return modules <= SMALL or (owner.section in MEDIA and users >= max(2, _COMMON * modules))


def _programs(name: str, about: str, modules: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each program that a module starts or looks for. Only modules that could matter are parsed."""
    launching = {path for path, text in modules.items() if any(it in text for it in _LAUNCHES)}
    named = {
        path: {it for it in _FIRST_WORD.findall(text) if ".so" not in it and owner_of(it)}
        for path, text in modules.items()
        if path in launching or (launching and len(modules) <= 3 * SMALL)
    }
    counts = Counter(it for words in named.values() for it in words)
    wanted = {it for it in counts if _is_worth_a_word(it, counts[it], len(modules))}
    wanted |= {it for it in counts if is_advised(it, name, about, in_prose=True)}
    for path, words in named.items():
        # A wrapper often keeps its program's name far from where it starts it.
        found = {it for it in words & wanted if len(modules) <= 3 * SMALL and is_advised(it, name, about)}
        if path in launching and words & wanted - found:
            module = _Module(modules[path])
            calls = (call for callee, call, _ in module.calls if _LAUNCHER.fullmatch(callee))
            commands = (text for call in calls for text in module.texts(call.args[:1], every=False))
            found |= wanted & {text.strip().partition(" ")[0] for text in commands}
        yield from ((it, path) for it in found)


def _libraries(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each library that a module opens, and whether the module's import fails without that."""
    if any(it in text for it in _ASKS_FOR_EGL):
        yield "libEGL.so", False
    could_open = any(it in text for it in _OPENS) and re.search("ctypes|ffi|load_library", text)
    module = _Module(text if could_open else "")
    for callee, call, on_import in module.calls:
        for word in module.texts(call.args, every=True) if any(it in callee for it in _OPENS) else ():
            if re.fullmatch(r"lib[\w+.-]+\.so[.\d]*", word):
                yield word, on_import
            elif re.fullmatch(r"[\w+.-]{2,}", word) and not callee.endswith(("CDLL", "LoadLibrary")):
                yield f"lib{word[3:] if word.startswith('lib') else word}.so", on_import


def _imported(modules: Mapping[str, str]) -> set[str]:
    """List the modules that importing the package always runs."""
    return follow_imports(modules, [path for path in modules if "." not in _module_name(path)])[0]


def follow_imports(modules: Mapping[str, str], start: Iterable[str]) -> tuple[set[str], set[str]]:
    """Follow the imports that stand at the top level of those files, and so always run.

    Return the paths that are reached, and the first part of each name that is imported.
    """
    paths = {_module_name(path): path for path in modules}
    found, names, waiting = set(), set(), list(map(_module_name, start))
    while waiting:
        name = waiting.pop()
        names.add(name.partition(".")[0])
        if name in paths and paths[name] not in found:
            found.add(paths[name])
            home = [*name.split("."), *[""] * paths[name].endswith("/__init__.py")]
            waiting.append(name.rpartition(".")[0])
            code = re.sub(r"(?s)(\"\"\"|''').*?\1|#[^\n]*", "", modules[paths[name]])
            for dots, source, members in _IMPORT.findall(code):
                above = ".".join(filter(None, [*(home[: -len(dots)] if dots else ()), source]))
                imported = re.findall(r"(?:^|[,(])\s*([\w.]+)", members)
                waiting += [above, *(f"{above}.{it}".lstrip(".") for it in imported)]
    return found, names - {""}


def _module_name(path: str) -> str:
    return re.sub(r"^src/|(/__init__)?\.py$", "", path).replace("/", ".")


class _Module:
    """A module's calls, and the texts that may reach them. It pays no heed to order or scope."""

    def __init__(self, text: str) -> None:
        self.calls: list[tuple[str, ast.Call, bool]] = []
        """Each with its function's name, and whether a failure of it would end the import."""
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._visit(ast.parse(text), "", True)
        except (SyntaxError, ValueError, RecursionError):
            pass  # It is for another Python, and so does not run here either.

    def _visit(self, node: ast.AST, function: str, on_import: bool) -> None:
        if isinstance(node, ast.Call):
            self.calls.append((_name(node.func, dotted=True), node, on_import))
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                self._values[_name(target)].append(node.value)
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            self._values[_name(node.target)].append(node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._values[_name(node.target)] += getattr(node.iter, "elts", [node.iter])
        elif isinstance(node, ast.Return) and node.value:
            self._values[f"{function}()"].append(node.value)
        elif isinstance(node, ast.arguments):
            pairs = [*zip(node.args[::-1], node.defaults[::-1]), *zip(node.kwonlyargs, node.kw_defaults)]
            for parameter, default in pairs:
                self._values[parameter.arg] += [default] if default else []
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            function, on_import = getattr(node, "name", ""), False
        elif isinstance(node, ast.Try):
            on_import &= any(isinstance(it, ast.Raise) for each in node.handlers for it in ast.walk(each))
        for child in ast.iter_child_nodes(node):
            self._visit(child, function, on_import)

    def texts(self, nodes: Iterable[ast.expr], *, every: bool) -> Iterator[str]:
        """Yield the texts that these may start with. Of a list, take `every` item or only the first."""
        waiting, seen = list(nodes), {""}

        def values(name: str) -> list[ast.expr]:
            is_new = name not in seen
            seen.add(name)
            return self._values.get(name, []) if is_new else []

        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, (ast.List, ast.Tuple)):
                waiting += node.elts if every else node.elts[:1]
            elif isinstance(node, (ast.JoinedStr, ast.BoolOp)):
                waiting += node.values if isinstance(node, ast.BoolOp) else node.values[:1]
            elif isinstance(node, (ast.FormattedValue, ast.Starred)):
                waiting.append(node.value)
            elif isinstance(node, ast.BinOp):
                waiting.append(node.left)
            elif isinstance(node, ast.IfExp):
                waiting += [node.body, node.orelse]
            elif isinstance(node, ast.Call):
                callee = _name(node.func)
                waiting += [*values(f"{callee}()"), *node.args[callee in ("get", "getenv") :][:1]]
                if callee in ("split", "format") and isinstance(node.func, ast.Attribute):
                    waiting.append(node.func.value)
            else:
                waiting += values(_name(node))


def _name(node: ast.expr, *, dotted: bool = False) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}" if dotted else node.attr
    return node.id if isinstance(node, ast.Name) else ""

"""The commands for which a spec has keys: those of apt, pip, uv, Poetry, Pipenv and conda."""

import argparse
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from packaging.utils import canonicalize_name

from imgbuild.host import process
from imgbuild.project.conda_packages import add_conda_specs
from imgbuild.project.docker.keys import is_for_the_build
from imgbuild.project.docker.shell import CONDAS, SECRET, Call, Command, is_known, joined
from imgbuild.project.docker.stage import Built, Clone, Placed, Request, Stage, Step, Text, is_within
from imgbuild.project.environments import read_conda
from imgbuild.project.findings import Findings
from imgbuild.project.installs import add_install, remove_packages
from imgbuild.project.python import read_packaging
from imgbuild.spec.credentials import is_credential, masked
from imgbuild.spec.packages import PROJECT_FILES
from imgbuild.spec.projects.needs import Needs, git_address
from imgbuild.spec.projects.pip_files import logical_lines, parse_line
from imgbuild.spec.projects.pip_options import ALL, Install, Tool, parse_install
from imgbuild.spec.projects.pyproject import Pyproject, by_name
from imgbuild.spec.text import Invalid

_IS_PATH = re.compile(
    r"(?![\w+]+://|[\w.-]+(\[.*\])? *@)([./~].*|[^<>=;]*(/.*|\.(whl|tar\.gz|zip)(\[.*\])?))"
)
_LOCKS = {"uv": "uv.lock", "poetry": "poetry.lock", "pipenv": "Pipfile.lock"}
# Those of `uv add` and `poetry add` that take a value, which is no package.
_ADD_OPTIONS = """
    --group/-G --optional --extra/--extras/-E --source --platform --marker/--markers/-m --bounds --package
    --python/-p --project/--directory/-C/-P --index --default-index --index-url/-i --extra-index-url
    --find-links/-f --index-strategy --prerelease --resolution --exclude-newer --link-mode --cache-dir
    --rev --tag --branch --constraints/-c
"""


def _options(words: Iterable[str], with_value: str) -> tuple[dict[str, list[str]], list[str]]:
    """Return the values of some options, each by its first spelling, and the words that are no options."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names in (it.split("/") for it in with_value.split()):
        parser.add_argument(*names, dest=names[0], action="append", default=[])
    try:
        given, rest = parser.parse_known_args(list(words))
    except argparse.ArgumentError:
        raise Invalid("an option lacks its value") from None
    return vars(given), [word for word in rest if not word.startswith("-")]


@dataclass
class Installers:
    """Reads one command."""

    found: Findings
    stage: Stage
    command: Command
    where: str

    def read(self, reason: str) -> None:
        stage, command = self.stage, self.command
        try:
            if not any([self._call(it) for it in command.certain]):  # noqa: C419
                self._note_files()
                stage.history.append(Step(command, self.where, reason))
        except Invalid as fault:
            stage.history.append(Step(command, self.where, fault.message))
            stage.requests.append(_installs_unseen)

    def _through_xargs(self, call: Call) -> bool:
        """Follow `xargs` where it hands a file's lines to an installer."""
        named = re.search(r"(?:^cat|<|xargs.* -a) *([^\s|]+)", self.command.text)
        starts = (
            at for at, it in enumerate(call.words) if re.fullmatch(r"apt(-get)?|uv|(pip|python)[\d.]*", it)
        )
        text = named and self.stage.text_at(self.command.path(named[1]))
        if not (named and text and (start := next(starts, 0))):
            return False
        words = [it for _, line in logical_lines(text) for it in line.split()]
        return self._call(
            Call([*call.words[start:], *(words if "apt" in call.words[start] else ["-r", named[1]])])
        )

    def _call(self, call: Call) -> bool:
        if call.program == "xargs":
            return self._through_xargs(call)
        program, words = re.sub(r"(?<=pip|hon)[\d.]+$", "", call.program), call.words[1:]
        if version := re.fullmatch(r"(?:python|pip)(3\.\d+)", call.program):
            self._python(version[1])
        if program == "python" and words[:1] == ["-m"] and words[1:]:
            program, words = words[1], words[2:]
        verbs = [it for it in words if not it.startswith("-")]
        match program, verbs:
            case "apt" | "apt-get" | "aptitude", _ if "install" in verbs:
                self._apt(words)
            case "pip" | "mim" | "uv", ["pip", *_] | ["install" | "uninstall" | "wheel" | "download", *_]:
                return self._pip(call, words, "uv" if program == "uv" else "pip")
            case "uv" | "poetry", ["add", *_]:
                self._add(call, words)
            case "uv" | "poetry" | "pipenv" | "pdm", ["sync" | "install" | "export" | "requirements", *_]:
                self._project(program, words)
            case "python", [script, "install" | "develop", *_] if script.endswith("setup.py"):
                self._request(call, Install(requirements=[f"./{posixpath.dirname(script)}"]))
            case (
                ("python", ["setup.py", "bdist_wheel", *_]) | ("build", _) | ("uv" | "poetry", ["build", *_])
            ):
                folder = next(iter(_options(words, "--outdir/--out-dir/-o")[0]["--outdir"]), "dist")
                self._request(call, Install(requirements=["."]), into=folder)
            case ("venv" | "virtualenv", _) | ("uv", ["venv", *_]):
                given, rest = _options(words, "--python/-p --prompt")
                self.stage.pythons.append(self.command.path(rest[-1] if rest[program == "uv" :] else ".venv"))
                self._python(*given["--python"])
            case ("uv", ["python", "install" | "pin", *versions]) | ("pyenv", ["install", *versions]):
                self._python(*versions)
            case _, ["install" | "create" | "env", *_] if program in CONDAS:
                return self._conda(words)
            case _:
                return False
        return True

    def _python(self, *versions: str) -> None:
        if found := re.search(r"3\.\d+", " ".join(versions)):
            self.stage.requests.append(partial(_hint_python, version=found[0]))

    def _add(self, call: Call, words: list[str]) -> None:
        """Follow `uv add` or `poetry add`."""
        given, (_, *names) = _options(words, f"--requirements/-r {_ADD_OPTIONS}")
        named = [it for it in names if re.match(r"[A-Za-z]", it)]
        install = Install(requirements=named, files=given.pop("--requirements"))
        unused = (option for option, values in given.items() if values)
        install.left_out += [f"the option {it}, since only the names of `add` are followed" for it in unused]
        self._request(call, install)

    def _apt(self, words: list[str]) -> None:
        _, operands = _options(words, "--target-release/--default-release/-t --option/-o --config-file/-c")
        for name in operands[operands.index("install") + 1 :]:
            if not is_known(name):
                self._leave("an OS package that only a build can name")
            elif name.endswith(".deb"):
                self._leave(f"{masked(posixpath.basename(name))}, which is not from the base's own archive")
                self.stage.has_gaps = True
            elif version := re.fullmatch(r"python(3\.\d+)(-\w+)?(=.*)?", name):
                self._python(version[1])
            else:
                self.stage.apt.append(name)

    def _pip(self, call: Call, words: list[str], tool: Tool) -> bool:
        verb = next((it for it in words if it in ("install", "sync", "uninstall", "wheel", "download")), None)
        if not verb:
            return False
        words = words[words.index(verb) + 1 :]
        if verb == "uninstall":
            names = [it for it in _options(words, "--python/-p -r")[1] if is_known(it)]
            self.stage.requests.append(partial(remove_packages, names=names, where=self.where))
            return True
        into = None
        if verb in ("wheel", "download"):
            text = re.sub(r"(?<=\0)(-[wd]|--wheel-dir|--dest)(?=[\0=])", "--target", "\0".join(["", *words]))
            words, into = text.split("\0")[1:], "."
        given, _ = _options(words, "--target/-t/--prefix/--root")
        for folder in filter(is_known, given["--target"]):
            if into:
                into = folder
            else:
                self.stage.pythons.append(self.command.path(folder))
        # What follows -e is a folder, even if it looks like a name.
        pairs = pairwise(["", *words])
        words = [
            f"./{it}" if before in ("-e", "--editable") and re.match(r"[\w.-]+(\[|$)", it) else it
            for before, it in pairs
        ]
        install = parse_install(words, tool)
        install.left_out = [it for it in install.left_out if not re.search("--(target|prefix|root)", it)]
        if verb == "sync":
            install.files, install.requirements = install.requirements, []
        variables = {**self.command.variables, **call.assigned}
        install.index_url = install.index_url or variables.get("PIP_INDEX_URL", "")
        install.extra_indexes += variables.get("PIP_EXTRA_INDEX_URL", "").split()
        self._request(call, install, into=into)
        return True

    def _request(self, call: Call, install: Install, into: str | None = None) -> None:
        """Ask for an installation, with the project's own paths in place of the container's."""
        requests: list[Request] = []
        own = replace(
            install, requirements=[], files=[], constraint_files=[], override_files=[], find_links=[]
        )
        for text in self._known(install.requirements):
            own.requirements += self._package(text, requests) if _IS_PATH.fullmatch(text) else [text]
        for key in ("files", "constraint_files", "override_files"):
            for name in self._known(getattr(install, key)):
                getattr(own, key).extend(self._file(name, own, requests))
        for place in self._known(install.find_links):
            source = None if "://" in place else self.stage.find(self.command.path(place))
            requests += source.requests if isinstance(source, Built) else ()
            own.find_links += [self._own(source)] if isinstance(source, Path) else [place] * ("://" in place)
        own.index_url = "".join(self._known([install.index_url]))
        own.extra_indexes = list(self._known([*install.first_indexes, *install.extra_indexes]))
        own.first_indexes = []
        if requests and install.no_index:
            name = canonicalize_name(read_packaging(Findings(self.found.folder)).name)
            own.requirements = [it for it in own.requirements if canonicalize_name(it) != name]
        # Wheels are made without their dependencies only because another command brings those.
        own.no_deps = own.no_deps and not into
        requests.append(partial(add_install, install=own, where=self.where))
        requests.append(partial(self._add_variables, own, call.assigned))
        self._keep(requests, into)

    def _keep(self, requests: list[Request], into: str | None) -> None:
        if into is None:
            self.stage.requests += [it for it in requests if it not in self.stage.requests]
        else:
            earlier = self.stage.find(path := self.command.path(into))
            requests = [*(earlier.requests if isinstance(earlier, Built) else ()), *requests]
            self.stage.history.append(Placed(path, Built(tuple(requests)), self.where))

    def _known(self, words: Iterable[str]) -> Iterator[str]:
        for word in words:
            if is_known(word):
                yield word
            else:
                start = masked(re.split("[^ -~]", word)[0])
                names = ", ".join(self.command.used)
                why = f"holds a secret ({names})" if SECRET in word else "only a build can tell"
                self._leave(f"pip's argument {start}..., which {why}", is_install=True)

    def _package(self, text: str, requests: list[Request]) -> list[str]:
        name, bracket, extras = text.partition("[")
        path, stage = self.command.path(name), self.stage
        files = [joined(path, it) for it in PROJECT_FILES]
        sources = [stage.find(it) for it in (*files, path)]
        if "*" in name and isinstance(folder := stage.find(posixpath.dirname(path)), Path):
            return [self._own(it) for it in sorted(folder.glob(posixpath.basename(path)))]
        match next(filter(None, sources), None):
            case Path() as file if file.name in PROJECT_FILES or file.is_file():
                self._check_edits(path, *files)
                return [self._own(file.parent if file.name in PROJECT_FILES else file) + bracket + extras]
            case Built() as built:
                requests += built.requests
            case Clone() if isinstance(clone := sources[-1], Clone):
                self._check_edits(path, *files)
                stage.installed_clones.append(next(stage.providers(path))[0].target)
                return [git_address(clone.url, clone.ref, clone.subdirectory) + bracket + extras]
            case _:
                self._leave(f"{masked(path)}, which is not a package in the project", is_install=True)
        return []

    def _file(self, name: str, install: Install, requests: list[Request]) -> list[str]:
        path = self.command.path(name)
        match None if "://" in name else self.stage.find(path):
            case Path() as file if file.is_file():
                self._check_edits(path)
                if ALL in install.extras:
                    install.extras += Pyproject(file, Needs([])).extras
                return [self._own(file)]
            case Text(content):
                for _, line in logical_lines(content):
                    self._request(Call(["pip"]), parse_line(line))
            case Built() as built:
                requests += built.requests
            case _:
                self._leave(
                    f"the requirements of {masked(name)}, which is not in the project", is_install=True
                )
        return []

    def _check_edits(self, *paths: str) -> None:
        for step in self.stage.steps:
            command = step.command
            edited = [it for call in command.calls if "-i" in call.words for it in call.operands]
            is_patched = command.cwd in paths and re.match(r"git apply|patch (?!.*-d )", command.text)
            if is_patched or {*command.outputs, *map(command.path, edited)} & set(paths):
                name = posixpath.basename(paths[0])
                self.stage.notes.append(f"{step.where}: the change to {name}, which is installed as it was")

    def _own(self, path: Path) -> str:
        return f"./{path.relative_to(self.found.folder).as_posix()}".removesuffix("/.")

    def _leave(self, what: str, *, is_install: bool = False) -> None:
        self.stage.notes.append(f"{self.where}: {what}")
        self.stage.requests += [_installs_unseen] if is_install else []

    def _add_variables(self, install: Install, assigned: Mapping[str, str], found: Findings) -> None:
        """Hand a package's build the variables of its command, and those that its setup.py names."""
        only = install.requirements[0] if len(install.requirements) == 1 and not install.files else ""
        name = re.split(r"[\[<>=!~ @]", only)[0] if "://" not in only.partition("@")[0] else ""
        if only.startswith(".") and (folder := found.folder / name).is_dir():
            name, script = read_packaging(Findings(folder)).name, folder / "setup.py"
            code = script.read_bytes().replace(b"'", b'"') if script.is_file() else b""
            named = {k: v for k, v in self.command.variables.items() if f'"{k}"'.encode() in code}
            named.pop("HOME", None)
            assigned = {**named, **assigned}
        for variable, value in assigned.items():
            if is_for_the_build(variable) or variable in ("PATH", "TMPDIR", "GIT_LFS_SKIP_SMUDGE"):
                continue
            if re.fullmatch(r"\w[\w.-]*", name) and is_known(value) and not is_credential(variable, value):
                entry = found.keys.setdefault("source", {}).setdefault(canonicalize_name(name), {})
                entry.setdefault("env", {})[variable] = value
            else:
                found.left.append(f"{self.where}: {variable} for a build; set it under `source`")

    def _project(self, tool: str, words: list[str]) -> None:
        """Follow `uv sync`, `poetry install` or their kin, which read the project's own files."""
        given, verbs = _options(
            words,
            "--extra/--extras/-E --no-extra --group/--with/-G --only-group/--only --no-group/--without "
            "--project/--directory/-C/-P --package --python/-p --output-file/--output/-o --format/-f "
            "--no-install-package --categories",
        )
        if tool == "pipenv" and verbs[1:]:
            self._request(Call([tool]), Install(requirements=verbs[1:]))
            return
        folder = self.command.path(next(iter(given["--project"]), "."))
        manifest = self.stage.find(joined(folder, "Pipfile" if tool == "pipenv" else "pyproject.toml"))
        # A step may have gathered them, to spare Docker's cache.
        manifest = manifest or self.found.folder / "pyproject.toml"
        if not isinstance(manifest, Path) or not manifest.is_file():
            raise Invalid("the files that it reads are not the project's")
        lock = manifest.with_name(_LOCKS.get(tool, manifest.name))
        names = {key: re.findall(r"[\w.-]+", " ".join(given[key])) for key in given}
        install = Install(files=[self._own(lock if lock.is_file() else manifest)])
        if tool == "pipenv":
            install.extras, is_package = ["dev"] if {"--dev", "-d"} & set(words) else [], False
        else:
            project = Pyproject(manifest, Needs([]))
            install.extras, is_package = _chosen(tool, project, names, words), _is_package(tool, project)
        skips = re.search(r"--no-(root|self|install-(project|workspace|local))|--only-", " ".join(words))
        installs = verbs[0] in ("sync", "install")
        if installs and is_package and not skips and "main" in (names["--only-group"] or ["main"]):
            install.requirements = [self._own(manifest.parent)]
        for option in ("--package", "--no-install-package"):
            install.left_out += [f"{option} {it}, since the whole lock is followed" for it in names[option]]
        if tool == "uv":
            pinned = self.stage.text_at(joined(folder, ".python-version")) or ""
            self._python(*given["--python"], self.command.variables.get("UV_PYTHON", ""), pinned)
            self.stage.pythons.append(
                joined(folder, self.command.variables.get("UV_PROJECT_ENVIRONMENT", ".venv"))
            )
        into = None if installs else [*given["--output-file"], *self.command.outputs, "."][0]
        self._keep([partial(add_install, install=install, where=self.where)], into)

    def _conda(self, words: list[str]) -> bool:
        given, operands = _options(
            words, "--file/-f --channel/-c --name/-n --prefix/-p --root-prefix/-r --solver"
        )
        if operands[0] == "env" and operands[1:2] not in (["create"], ["update"]):
            return False
        self.stage.pythons += map(self.command.path, [*given["--prefix"], *given["--root-prefix"]])
        specs = list(self._known(operands[2 if operands[0] == "env" else 1 :]))
        for name in given["--file"] or (["environment.yml"] if operands[0] == "env" and not specs else []):
            file = self.stage.find(self.command.path(name))
            if not isinstance(file, Path):
                raise Invalid(f"{masked(name)} is not in the project")
            if file.suffix in (".yml", ".yaml"):
                self._check_edits(self.command.path(name))
                self.stage.requests.append(partial(read_conda, name=self._own(file)[2:]))
            else:
                text = self.stage.text_at(self.command.path(name)) or ""
                specs += [line for _, line in logical_lines(text)]
        if specs:
            channels = [it for it in given["--channel"] if is_known(it)]
            self.stage.requests.append(
                partial(add_conda_specs, specs=specs, where=self.where, channels=channels)
            )
        return True

    def _note_files(self) -> None:
        """Keep track of what a later installation may read: folders, clones, and files that were moved."""
        stage, command = self.stage, self.command
        for call in command.certain:
            paths = [command.path(it) for it in call.operands]
            sources = [it for it in map(stage.find, paths) if it]
            if call.program == "mkdir":
                stage.folders += paths
            elif call.program == "git":
                self._git(call)
            elif call.program in ("cp", "mv") and len(paths) == 2 and (source := stage.find(paths[0])):
                name = posixpath.basename(call.operands[0]) if stage.is_folder(paths[1]) else ""
                stage.history.append(Placed(joined(paths[1], name), source, self.where))
            elif len(command.outputs) != 1 or stage.find(command.outputs[0]):
                continue
            elif call.program in ("grep", "sed", "awk", "cat") and len(sources) == 1:
                stage.history.append(Placed(command.outputs[0], sources[0], self.where))
            elif call.program == "cat" and len(lines := command.text.split("\n")) > 2:
                stage.history.append(Placed(command.outputs[0], Text("\n".join(lines[1:-1])), self.where))

    def _git(self, call: Call) -> None:
        given, operands = _options(call.words[1:], "--branch/-b --depth -C -c --jobs/-j --origin/-o --filter")
        folder = self.command.path(next(iter(given["-C"]), "."))
        match operands:
            case ["clone", url, *name] if is_known(url):
                repository = posixpath.basename(url.rstrip("/")).removesuffix(".git")
                target, ref = joined(folder, next(iter(name), repository)), "".join(given["--branch"])
                if not ref and self._is_own_repository(repository):
                    self.stage.history.append(Placed(target, self.found.folder, self.where, is_copy=True))
                    self._leave(f"the clone of {masked(url)}, since this folder is copied in its place")
                else:
                    self.stage.history.append(Placed(target, Clone(url, ref), self.where))
            case ["checkout" | "reset" | "switch", ref, *_] if ref != "." and "--" not in call.words:
                clones = (it for it in reversed(self.stage.placed) if is_within(folder, it.target))
                if (placed := next(clones, None)) and isinstance(placed.source, Clone):
                    ref = re.sub("^(origin|tags)/", "", ref)
                    self.stage.history.append(replace(placed, source=replace(placed.source, ref=ref)))

    def _is_own_repository(self, name: str) -> bool:
        folder = self.found.folder
        names = [folder.name, read_packaging(Findings(folder)).name]
        if (folder / ".git").exists():
            remotes = process.run(["git", "config", "--get-regexp", r"remote\..*\.url"], cwd=folder).stdout
            names += re.findall(r"(?m)([^/:]+?)(?:\.git)?/?$", remotes)
        return canonicalize_name(name) in map(canonicalize_name, names)


def _installs_unseen(found: Findings) -> None:
    found.installs_unseen = True


def _hint_python(found: Findings, version: str) -> None:
    found.hints["python"] = version


def _is_package(tool: str, project: Pyproject) -> bool:
    if tool == "poetry":
        return project.tool.get("poetry", {}).get("package-mode") is not False
    return bool(project.uv.get("package", project.document.get("build-system")))


def _chosen(tool: str, project: Pyproject, names: Mapping[str, list[str]], flags: list[str]) -> list[str]:
    """List the extras and groups that a command installs, with those that its tool takes by default."""
    poetry = project.tool.get("poetry", {})
    own_groups = by_name(poetry.get("group", {}))
    # uv's older `dev-dependencies` are a group to uv alone.
    standard = project.groups if tool == "uv" else by_name(project.document.get("dependency-groups", {}))
    groups = [*standard, *own_groups]
    skips_usual = names["--only-group"] or {"--no-default-groups", "--prod"} & set(flags)
    if skips_usual or (tool, flags[0]) == ("poetry", "export"):
        usual = []
    elif "--all-groups" in flags:
        usual = groups
    elif tool == "poetry":
        usual = [it for it in groups if not own_groups.get(it, {}).get("optional")]
    else:
        stated = project.uv.get("default-groups", ["dev"])
        usual = groups if stated == "all" else [it for it in map(canonicalize_name, stated) if it in groups]
    extras = [*project.extras, *poetry.get("extras", ())] if "--all-extras" in flags else names["--extra"]
    chosen = dict.fromkeys(
        map(canonicalize_name, [*extras, *names["--group"], *names["--only-group"], *usual])
    )
    unwanted = ["main", *names["--no-group"], *names["--no-extra"], *(["dev"] if "--no-dev" in flags else [])]
    return [it for it in chosen if it not in map(canonicalize_name, unwanted)]

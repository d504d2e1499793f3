"""Finds a project's Dockerfile, and reads from it, or from cog.yaml, the spec that gives the same image."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from e2b_dockerfile_utils import DockerfileAst

from imgbuild.errors import BadInput
from imgbuild.project.docker import bases
from imgbuild.project.docker.instructions import Reader, matches, own_sources, parse
from imgbuild.project.docker.keys import add_commands, add_copies, add_ports, add_variables, ignore_rules
from imgbuild.project.docker.stage import Placed, Stage
from imgbuild.project.docker.steps import Steps
from imgbuild.project.findings import Findings
from imgbuild.project.installs import add_install
from imgbuild.spec import values
from imgbuild.spec.projects.pip_files import parse_line
from imgbuild.spec.projects.pip_options import Install
from imgbuild.spec.walking import Rules

_PLACES = ("*", "[Dd]ocker*/*", "[Dd]ocker*/*/*", "container*/*", "*/[Dd]ocker/*", "deploy*/*")
_NAME = re.compile(r"(?i)(.+\.)?(docker|container)file([._-](?!.*(ignore|md|j2|in|template)$).+)?")
_FOR_OTHER_USES = re.compile(
    r"(?i)(^|[^a-z])(rocm|amd(?!64)|npu|xpu|hpu|tpu|ascend|intel|arm|aarch|jetson|l4t|ppc|s390x|mac|win|windows"
    r"|docs?|ci|tests?|lint|dev|devcontainer|gitpod|frontend|examples?|third.?party|node_modules)(?![a-z])"
)

_COG_HINTS = {"cuda": "cuda", "cudnn": "cudnn", "python_version": "python"}
_COG_HOME = "/src"


def find_dockerfile(folder: Path) -> str | None:
    """Choose the Dockerfile of the project's program: one for CUDA if any, and the plainest name."""
    ranked = []
    for path in {it for place in _PLACES for it in folder.glob(place) if _NAME.fullmatch(it.name)}:
        name = path.relative_to(folder).as_posix()
        if not path.is_file() or name.startswith(".") or _FOR_OTHER_USES.search(name):
            continue
        images = _images(folder, name)
        if images and bases.is_of_no_use(images[-1]):
            continue
        is_cuda = any(map(bases.is_for_cuda, images)) or bool(re.search(r"(?i)gpu|cuda|nvidia", name))
        is_plain = path.name in ("Dockerfile", "Containerfile")
        ranked.append(("cpu" in name.lower(), not is_cuda, "base" in name, not is_plain, len(name), name))
    return min(ranked)[-1] if ranked else None


def _images(folder: Path, name: str) -> list[str]:
    """List the base of each stage. A file with a fault has none, and reading it names the fault."""
    found = Findings(folder)
    try:
        tree = parse(found.text_of(name), name)
        reader = Reader(found, name, folder, tree.escape_token)
        for instruction in (it for it in tree.instructions if it.name in ("FROM", "ARG")):
            reader.follow(instruction)
    except BadInput:
        return []
    return [it.base for it in reader.stages]


def _context(folder: Path, name: str, tree: DockerfileAst) -> Path:
    """Take the folder, from the Dockerfile's own up to the project's, that has most of what it copies."""
    sources = own_sources(tree)
    folders = [folder / it for it in Path(name).parents]
    # `COPY . /app` means the project, and fits any folder.
    if any(it.strip("./") == "" for it in sources):
        folders.reverse()
    return max(folders, key=lambda it: sum(bool(matches(it, source)) for source in sources))


def read_dockerfile(found: Findings, name: str) -> None:
    """Read the last stage, with those that it starts from or takes its packages from."""
    tree = parse(found.text_of(name), name)
    reader = Reader(found, name, _context(found.folder, name, tree), tree.escape_token)
    for instruction in tree.instructions:
        reader.follow(instruction)
    if not reader.stages:
        raise BadInput(f"{name} has no FROM", "Add one, or name another file with --file.")
    stage = reader.stage
    bases.read_base(found, stage.base, [*stage.ancestors, stage][0].where)
    if python := bases.base_python(stage.python_base):
        found.hints["python"] = python
    _add_stage(found, stage, ignore_rules(found, name, reader.context))
    for other in reader.stages[:-1]:
        found.left += _left_behind(other, stage)
    found.left[:] = sorted(dict.fromkeys(found.left), key=lambda it: _line_of(it, name))


def _add_stage(found: Findings, stage: Stage, rules: list[Rules]) -> None:
    """Fill the keys from a stage that has been followed to its end."""
    before = [*found.keys.get("packages", ())]
    for request in stage.requests:
        request(found)
    if not found.keys.keys() & {"requirements", "conda"} and found.keys.get("packages", []) == before:
        found.installs_unseen = True
    steps = Steps(found, stage)
    steps.choose()
    add_variables(found, stage, list(steps.missing))
    copies = [it for it in stage.placed if it.is_copy and it not in steps.removed]
    found.add("run", *add_copies(found, copies, rules))
    found.keys["run"] += [*steps.scripts(), *add_commands(found, stage)]
    found.add("apt", *stage.apt)
    add_ports(found, stage)
    if stage.workdir != "/":
        found.keys["workdir"] = stage.workdir
    if not stage.is_root:
        found.keys["user"] = values.user(stage.user)
    found.keys = {key: value for key, value in found.keys.items() if value}
    found.left += stage.notes
    if stage.routine:
        found.left.append(f"{_lines(stage.routine)}: upkeep that the image does by itself, or does not need")


def _left_behind(other: Stage, last: Stage) -> list[str]:
    """Say what a stage does that does not reach the spec."""
    if other in last.ancestors:
        return []
    shared = [it for stage in other.ancestors if stage in last.ancestors for it in stage.requests]
    if not any(it in last.requests and it not in shared for it in other.requests):
        return [f"{other.where}: what the stage {other.name} builds"]
    notes = [it for it in other.notes if it not in last.notes]
    seen = [it for stage in (last, *other.ancestors) for it in stage.steps]
    if lines := [it.where for it in other.steps if it not in seen]:
        notes.append(f"{_lines(lines)}: what the stage {other.name} does besides installing Python packages")
    if names := " ".join(it for it in dict.fromkeys(other.apt) if it not in last.apt):
        notes.append(
            f"{other.where}: {names}, which only a build needs; name them under `source` if it fails"
        )
    return notes


def _lines(places: Iterable[str]) -> str:
    names, _, lines = zip(*(it.partition(":") for it in places), strict=True)
    return ":".join(filter(None, [names[0], ", ".join(sorted(set(lines), key=lambda it: (len(it), it)))]))


def _line_of(note: str, name: str) -> int:
    line = re.match(rf"{re.escape(name)}:(\d+): ", note)
    return int(line[1]) if line else 1 << 30


def read_cog(found: Findings, name: str) -> None:
    """Read cog.yaml as the Dockerfile that Cog would make of it."""
    document = found.yaml_of(name)
    build, folder = dict(document.pop("build", None) or {}), (found.folder / name).parent
    for key, own in _COG_HINTS.items():
        if version := re.match(r"\d+(\.\d+)?", build.pop(key, "")):
            found.hints[own] = version[0]
    reader = Reader(found, name, folder, where=name)
    reader.start("python")
    stage = reader.stage
    stage.apt += (it for line in build.pop("system_packages", None) or () for it in line.split())
    for variable, _, value in (it.partition("=") for it in document.pop("environment", None) or ()):
        stage.set_env(variable, value, name)

    installs = [parse_line(it) for it in build.pop("python_packages", None) or ()]
    if file := build.pop("python_requirements", None):
        installs.append(Install(files=[(folder / file).relative_to(found.folder).as_posix()]))
    stage.requests += (partial(add_install, install=it, where=name) for it in installs)
    for step in (*(build.pop("pre_install", None) or ()), *(build.pop("run", None) or ())):
        has_secret = isinstance(step, dict) and bool(step.get("mounts"))
        reader.shell(step["command"] if isinstance(step, dict) else step, "it may read a secret" * has_secret)
    stage.history.append(Placed(_COG_HOME, folder, name, is_copy=True))
    stage.workdir = _COG_HOME
    _add_stage(found, stage, ignore_rules(found, name, folder))

    version = build.pop("sdk_version", "")
    for key in ("run", "predict", "train"):
        if entry := document.pop(key, None):
            add_install(found, Install(requirements=[f"cog=={version}" if version else "cog"]), name)
            found.left.append(f"{name}: Cog's server for {entry}; set `cmd` to start one")
    unused = [*(f"build.{key}" for key in build if key != "gpu"), *document]
    found.left += [f"{name}: `{key}`, which only Cog has a use for" for key in unused]

"""Writes a project's first spec, and settles by solving it which of the authors' choices it can keep."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.check.conventions import PACKAGE_OF_MODULE, normalise, package_of_module
from imgbuild.check.nvidia import FAMILIES, USUAL_FAMILY
from imgbuild.context import Context
from imgbuild.errors import BadInput, ImgbuildError, Refused, SurroundingsError
from imgbuild.fetch.rules import PROJECTS, is_framework
from imgbuild.host import progress
from imgbuild.host.files import shipped, write_atomic
from imgbuild.lock import Lock, Stack, existing_lock, write_lock
from imgbuild.project.apt import map_apt
from imgbuild.project.findings import Findings, blaming
from imgbuild.project.python import SITE, imported_modules, needed_modules
from imgbuild.project.reading import LOCKS, Project, read_project
from imgbuild.publish.parents import Parents, is_imgbuilds
from imgbuild.solve.pins import Hints, Start
from imgbuild.solve.target import minor_of, starts_with
from imgbuild.solve.update import Outcome, parent_lock, solve_spec
from imgbuild.solve.uv import Failure, Unsolvable
from imgbuild.spec import values
from imgbuild.spec.finding import spec_files, visible_files
from imgbuild.spec.loading import free_path, load_spec, reference_to, write_new
from imgbuild.spec.model import DEFAULT_BASE, Spec
from imgbuild.spec.projects.hosts import USUAL_PYTHON
from imgbuild.spec.published import Wanted, is_reference
from imgbuild.spec.walking import IGNORE_FILE, walk

Keys = dict[str, Any]

_IGNORED = """\
# What stays out of the image.
.git
**/.env
**/.env.local
**/.env.*.local
**/.venv
**/venv
**/__pycache__
**/.*_cache
images/*.yaml
images/*.lock
"""
_COMMENTS = {
    "extends": "Hosts that have this image pull only the rest.",
    "as_of": "The project's last change. What it leaves unpinned is of that time; without this, of today.",
    "requirements": "Read where they are, at each build.",
    "copy": f"Paths start from images/. {IGNORE_FILE} says what is left out.",
    "imports": "Each build checks that these import.",
}
_ORDER = """
    description extends base python cuda cudnn flavor driver as_of requirements packages constraints indexes
    conda apt user workdir
""".split()  # noqa: SIM905
_TORCH = ("torch", "torchvision", "torchaudio")
_FIRST_FOR_AMPERE = dict(zip(_TORCH, ("1.13.1", "0.14.1", "0.13.1"), strict=True))
# READMEs often say to install these first. Each is imported by its own name.
_FRAMEWORKS = (_TORCH, ("jax",), ("tensorflow",))
_TAKES_EXTRAS = re.compile(r"(?P<file>\.\.(/(pyproject\.toml|setup\.cfg|\w+\.lock))?)(?P<extras>\[.*\])?")
_NO_SOLUTION = "with which the packages do not resolve"
_OFTEN_FORGOTTEN = {"einops", "matplotlib", "packaging", "pandas", "psutil", "requests", "scipy", "tqdm"}
_SMALL_ADDITION = 150_000_000
_GPU_EXTRA = re.compile(r"gpu|cuda.*|cu\d+|(py)?torch")


@dataclass(frozen=True)
class Initialised:
    path: Path
    extends: str | None
    read: tuple[str, ...]
    unread: tuple[str, ...]
    """Other files that could have been chosen."""
    left: tuple[str, ...]
    """What could not be carried over."""
    written: tuple[Path, ...]
    stack: Stack | None
    """None if the index was out of reach."""


@dataclass
class _Draft:
    """The spec while it is being settled."""

    path: Path
    found: Findings
    keys: Keys
    parents: Parents

    def write(self) -> None:
        write_atomic(self.path, self.text())

    def load(self) -> Spec:
        self.write()
        return load_spec(self.path, self.parents)

    def text(self) -> str:
        keys, found = dict(self.keys), self.found
        if keys.get("python") == USUAL_PYTHON and not keys.keys() & {"extends", "base"}:
            del keys["python"]
        if not keys.keys() & {"extends", "requirements", "packages", "cuda"}:
            keys["cuda"] = FAMILIES[USUAL_FAMILY].usual
        lines = [
            f"# From {', '.join(dict.fromkeys(found.read))}. Build it with: imgbuild build {self.path.stem}"
        ]
        for key in dict.fromkeys([*_ORDER, *keys]):
            if keys.get(key):
                lines += [*([f"# {_COMMENTS[key]}"] if key in _COMMENTS else []), _dumped(key, keys[key])]
        if any(SITE in step for step in keys.get("run", ())):
            lines.append("# The first step gives the copy the files that the project's build makes.")
        elif ".." in keys.get("packages", ()):
            lines.append(
                "# `..` in packages installs the project. If a copy is enough, edits build faster without."
            )
        if found.left:
            lines += ["", "# Not carried over:", *(f"#   {' '.join(it.split())}" for it in found.left)]
        return "\n".join(lines) + "\n"


def init_spec(
    name: str | None = None,
    *,
    files: Sequence[str] = (),
    parent: str | None = None,
    cuda: str | None = None,
    driver: str | None = None,
    context: Context | None = None,
) -> Initialised:
    """Write ./images/NAME.yaml for the project in this folder, with its lock. No file is overwritten."""
    context = context or Context()
    chosen = _checked("cuda", cuda, values.cuda_version) | _checked("driver", driver, values.driver_version)
    with progress.step("Reading the project"):
        project = read_project(Path.cwd(), files)
    found = project.found
    own_name = re.sub(r"[^a-z0-9]+", "-", (project.packaging.name or found.folder.name).lower()).strip("-")
    path = free_path(name or own_name or "app")
    if (lock_path := path.with_suffix(".lock")).exists():
        raise BadInput(f"{lock_path} already exists", "Choose another name. Nothing was changed.")
    parents, base = Parents(context), DEFAULT_BASE
    if parent and is_reference(parent) and is_imgbuilds(parent, context):
        rules = parents(Wanted(parent, None, (path,))).rules
        chosen["extends"], base, project = parent, rules.base, replace(project, pythons=[str(rules.python)])
    elif parent and re.search("[:@]", parent):
        chosen["base"] = base = parent
    elif parent:
        chosen["extends"] = reference_to(load_spec(parent, parents).path, path)

    map_apt(found, base, context)
    draft = _Draft(path, found, found.keys | chosen | {"python": project.pythons[0]}, parents)
    ignored = "" if (found.folder / IGNORE_FILE).exists() else _ignored(found)
    write_new(path, draft.text())
    written, lock = [path], None
    if ignored:
        write_new(found.folder / IGNORE_FILE, ignored)
        written.append(found.folder / IGNORE_FILE)
    try:
        _complete(draft, project)
        with progress.step(f"Locking {path.stem}"):
            lock = _locked(draft, project, context)
        write_lock(lock_path, lock)
        written.append(lock_path)
    except SurroundingsError as error:
        progress.warn(f"the spec is not locked yet: {error}")
    except (Refused, BadInput) as error:
        remedy = f"images/{path.name} is written. Fix it, then run `imgbuild build {path.stem}`."
        error.remedy = f"{error.remedy}\n{remedy}".strip()
        raise
    finally:
        draft.write()
    return Initialised(
        path,
        draft.keys.get("extends"),
        tuple(dict.fromkeys(found.read)),
        tuple(it for it in project.unread if it not in found.read),
        tuple(found.left),
        tuple(written),
        next(iter(lock.platforms.values())) if lock else None,
    )


def _checked(key: str, text: str | None, check: Callable[[str], str]) -> Keys:
    with blaming(f"--{key}"):
        return {key: check(text)} if text else {}


def _ignored(found: Findings) -> str:
    """Return a .dockerignore, with a line for each virtual environment that the usual patterns miss."""
    lines = []

    def skips(name: str, entry: os.DirEntry[str]) -> bool:
        if entry.name in (".venv", "venv", "node_modules"):
            return True
        if is_venv := entry.is_dir() and os.path.isfile(os.path.join(entry, "pyvenv.cfg")):
            lines.append(re.sub(r"[][*?\\!#]", r"\\\g<0>", name) + "\n")
        return is_venv

    walk(found.folder, judge=False, skips=skips)
    # A Dockerfile may copy one by name.
    lines += (
        f"!{it[3:]}\n" for it in found.keys.get("copy", ()) if re.fullmatch(r"[\w./-]*/\.env[\w.]*", it)
    )
    return _IGNORED + "".join(lines)


def _complete(draft: _Draft, project: Project) -> None:
    """Add what the files leave to the README, and the day of a project that no lock of its own pins."""
    found, spec = draft.found, draft.load()
    if found.installs_itself and not spec.requirement_files:
        spec = _with_own_lock(draft) or spec
    extras = list(project.packaging.extras)
    if not any(is_framework(it.name) for it in spec.packages):
        _add_framework(draft, extras)
        spec = draft.load()
    entries = [it for key in ("requirements", "packages") for it in draft.keys.get(key, ())]
    if own := next(filter(None, map(_TAKES_EXTRAS.fullmatch, entries)), None):
        taken = re.findall(r"[\w.-]+", own["extras"] or "")
        if others := [it for it in extras if it not in taken]:
            entry = f"{own['file']}[{','.join([*taken, others[0]])}]"
            found.left.append(f"the extras and groups {', '.join(others)}; add one as in '{entry}'")
    found.left += spec.left_out
    if project.dormant_since and not any(it.name in LOCKS for it in spec.requirement_files):
        draft.keys["as_of"] = project.dormant_since


def _with_own_lock(draft: _Draft) -> Spec | None:
    """Take the versions from the project's lock, which `pip install .` passes over, unless it is stale."""
    found, keys = draft.found, draft.keys
    name = next((it for it in ("uv.lock", "poetry.lock") if (found.folder / it).is_file()), None)
    if not name:
        return None
    entry = f"../{name}{found.own_entry.removeprefix('..')}"
    draft.keys = keys | {"requirements": [*keys.get("requirements", ()), entry]}
    with suppress(BadInput):
        if not (spec := draft.load()).stale_lock:
            found.read.append(name)
            return spec
    draft.keys = keys
    return None


def _add_framework(draft: _Draft, extras: Sequence[str]) -> None:
    """Take the extra that is for GPUs, or else the framework that the code imports most."""
    extra = next(filter(_GPU_EXTRA.fullmatch, extras), None)
    for key in ("requirements", "packages") if extra else ():
        for place, entry in enumerate(draft.keys.get(key, ())):
            if (own := _TAKES_EXTRAS.fullmatch(entry)) and not own["extras"]:
                draft.keys[key][place] = f"{entry}[{extra}]"
                return
    counts = imported_modules(draft.found)
    family = max(_FRAMEWORKS, key=lambda names: counts[names[0]])
    if counts[family[0]]:
        draft.keys["packages"] = [*filter(counts.get, family), *draft.keys.get("packages", ())]


def _locked(draft: _Draft, project: Project, context: Context) -> Lock:
    """Solve, and then write down the authors' choices that held and the parent that suits the result."""
    found, keys = draft.found, draft.keys
    is_chosen = bool(keys.keys() & {"extends", "cuda", "driver"})
    stated = {key: found.hints[key] for key in ("cuda", "cudnn") if key in found.hints and not is_chosen}

    hints = Hints(**stated, versions=found.preferred)
    outcome = _solved(draft, project, hints, context)
    outcome = _with_authors_build(draft, outcome.lock, hints, context) or outcome
    outcome = _for_todays_gpus(draft, outcome.lock, hints, context) or outcome
    outcome = _with_undeclared(draft, outcome, hints, context)
    for notice in outcome.notices:
        progress.warn(notice)

    lock = outcome.lock
    [stack] = lock.platforms.values()
    solved = dict(keys)
    for key, version in stated.items():
        if (own := getattr(stack, key)) and starts_with(Version(own), version):
            keys[key] = version
        else:
            found.left.append(f"{key}: {version}, {_NO_SOLUTION}")
    if found.hints.get("flavor") == "devel":
        if Version(stack.cuda).major >= 12:
            keys["flavor"] = "devel"
        else:
            found.left.append(f"flavor: devel, since there is no nvcc to be had for CUDA {stack.cuda}")
    for name, version in found.preferred.items():
        if stack.packages.get(name) != version:
            found.left.append(f"{name} {version} of the base, {_NO_SOLUTION}")
        else:
            keys["packages"] = [f"{it}=={version}" if it == name else it for it in keys.get("packages", ())]

    parents = [] if keys.keys() & {"extends", "base"} else _fitting(lock, keys.get("flavor", "runtime"))
    for choice in (*(_extending(keys, it, stack) for it in parents[:1]), keys):
        draft.keys = choice
        if choice == solved:
            break
        with suppress(Refused, BadInput, Unsolvable):
            # From the first lock's pins, which is quick.
            again = _solve(draft.load(), context, Start(lock)).lock
            if next(iter(again.platforms.values())).frameworks == stack.frameworks:
                return again
    found.left += [f"{key}: {keys[key]}, {_NO_SOLUTION}" for key in keys if key not in solved]
    draft.keys = solved
    return lock


def _solved(draft: _Draft, project: Project, hints: Hints, context: Context) -> Outcome:
    """Solve, and give up what init chose where it is in the way. A refusal has the cause that remains."""
    keys, start, left = draft.keys, Start(hints=hints), draft.found.left
    best, *others = project.pythons[:3]
    own_name = canonicalize_name(project.packaging.name)
    while True:
        try:
            outcome = _solve(draft.load(), context, start)
        except Unsolvable as error:
            failure = error.failure
        except (Refused, BadInput) as error:
            # A lock holds no address, so the spec names those that the project's build asks for.
            if new := [it for it in error.packages if it not in keys.get("packages", ())]:
                keys["packages"] = [*keys.get("packages", ()), *new]
                continue
            failure = Failure()
        else:
            if keys["python"] != best and project.states_python:
                left.append(f"Python {best}, on which the packages do not resolve")
            return outcome

        if failure.is_about_python and others:
            keys["python"] = others.pop(0)
            progress.say(f"Trying Python {keys['python']}")
            continue
        keys["python"], *others = project.pythons[:3]
        if project.is_listed_twice and own_name in failure.names and ".." in keys["packages"]:
            keys["packages"][keys["packages"].index("..")] = ".. --no-deps"
            left.append(f"what {project.packaging.lists_in} requires, since the other list contradicts it")
        elif "as_of" in keys:
            left.append(f"as_of: {keys.pop('as_of')}, {_NO_SOLUTION}")
        else:
            return _solve(draft.load(), context, start, explain=True)
        progress.say(f"Trying without {left[-1].partition(',')[0]}")


def _with_authors_build(draft: _Draft, lock: Lock, hints: Hints, context: Context) -> Outcome | None:
    """Take torch 1 from PyTorch's own index, where the default build has an older CUDA than the authors'.

    Such a build has no code for the GPUs that they used.
    """
    [stack], keys, torch = lock.platforms.values(), draft.keys, PROJECTS["torch"]
    if not (hints.cuda and stack.bundled_by == "torch" and Version(stack.cuda) < Version(hints.cuda)):
        return None
    if not any(it.has_build(Version(hints.cuda)) for it in torch.matching(Version(stack.packages["torch"]))):
        return None
    index = torch.index.format(cuda=hints.cuda.replace(".", ""))
    routes = {name: index for name in _TORCH if name in stack.packages}
    outcome = _tried(draft, {"indexes": routes | keys.get("indexes", {})}, hints, context)
    if not outcome:
        draft.found.left.append(f"torch's build for CUDA {hints.cuda}, which could not be had from {index}")
    return outcome


def _for_todays_gpus(draft: _Draft, lock: Lock, hints: Hints, context: Context) -> Outcome | None:
    """Move on from a torch with CUDA 10 that only the project's age has chosen. It runs on no A100."""
    [stack] = lock.platforms.values()
    if not (stack.bundled_by and Version(stack.cuda).major < 11 and "as_of" in draft.keys):
        return None
    pins = [f"{name}=={version}" for name, version in _FIRST_FOR_AMPERE.items() if name in stack.packages]
    return _tried(draft, {"constraints": [*draft.keys.get("constraints", ()), *pins]}, hints, context)


def _with_undeclared(draft: _Draft, outcome: Outcome, hints: Hints, context: Context) -> Outcome:
    """Add the small packages that the project's scripts import, and that its files forget.

    Anybody may publish a package under a module's name, so it must be well known, or named by a locked wheel.
    """
    [stack], found = outcome.lock.platforms.values(), draft.found
    there = {module for wheel in outcome.contents for module in wheel.modules}
    names = {*stack.packages, *(name for it in stack.conda for name, _ in it.provides)}
    entries = {it: package_of_module(it) for it in sorted(needed_modules(found) - there)}
    lacking = {
        module: entry
        for module, entry in entries.items()
        if not any(Requirement(entry).name in name for name in names)
    }
    known = _OFTEN_FORGOTTEN | {
        normalise(re.split(r"[^\w.-]", it)[0]) for wheel in outcome.contents for it in wheel.requires
    }
    taken = {
        module: entry
        for module, entry in lacking.items()
        if (entry in known or module in PACKAGE_OF_MODULE) and not is_framework(entry)
    }

    def is_small(lock: Lock) -> bool:
        [then] = lock.platforms.values()
        is_built = len(then.sources) > len(stack.sources)
        is_same = stack.packages.items() <= then.packages.items()
        return is_same and not is_built and then.download_size - stack.download_size < _SMALL_ADDITION

    changes = {"packages": [*draft.keys.get("packages", ()), *taken.values()]}
    if taken and (more := _tried(draft, changes, hints, context, outcome.lock, is_small)):
        progress.say(f"Adding {', '.join(taken.values())}, which the project imports and does not list")
        outcome, lacking = more, {it: entry for it, entry in lacking.items() if it not in taken}
    if lacking:
        advice = "if you run those, add the packages that have them"
        found.left.append(f"{', '.join(lacking)}, which scripts import and no file lists; {advice}")
    return outcome


def _tried(
    draft: _Draft,
    changes: Keys,
    hints: Hints,
    context: Context,
    previous: Lock | None = None,
    is_fit: Callable[[Lock], bool] = lambda lock: True,
) -> Outcome | None:
    """Keep the changes if the spec resolves with them."""
    keys = draft.keys
    draft.keys = keys | changes
    try:
        outcome = _solve(draft.load(), context, Start(previous, hints=hints))
    except (ImgbuildError, Unsolvable):
        return None
    finally:
        draft.keys = keys
    if not is_fit(outcome.lock):
        return None
    keys |= changes
    return outcome


def _solve(spec: Spec, context: Context, start: Start, *, explain: bool = False) -> Outcome:
    return solve_spec(spec, context, replace(start, parent=parent_lock(spec, context)), explain=explain)


def _extending(keys: Keys, parent: Spec, stack: Stack) -> Keys:
    inherited = existing_lock(parent)
    own = {key: value for key, value in keys.items() if key not in ("cuda", "cudnn", "flavor")}
    # A project's torch may pin another cuDNN than the catalog's.
    if stack.cudnn and inherited and all(it.cudnn != stack.cudnn for it in inherited.platforms.values()):
        own["cudnn"] = stack.cudnn.partition(".")[0]
    if stack.python == USUAL_PYTHON and not parent.python:
        del own["python"]
    return own | {"extends": parent.name}


def _fitting(lock: Lock, flavor: str) -> list[Spec]:
    """List the catalog images that have this CUDA and nothing that the project lacks, the largest first."""
    [(platform, stack)] = lock.platforms.items()
    if stack.bundled_by:
        return []  # It shares no layer with them.
    paths = (path for path in spec_files(shipped("images")) if path in visible_files().values())
    sizes = []
    for spec in map(load_spec, paths):
        theirs = parent.platforms.get(platform) if (parent := existing_lock(spec)) else None
        if not theirs or spec.flavor != flavor or minor_of(theirs.cuda) != minor_of(stack.cuda):
            continue
        same_cudnn = not stack.cudnn or Version(theirs.cudnn or "0").major == Version(stack.cudnn).major
        named = (Requirement(it.requirement) for it in spec.packages if not it.name.startswith("nvidia-"))
        if same_cudnn and all(
            it.name in stack.packages and stack.packages[it.name] in it.specifier for it in named
        ):
            sizes.append((theirs.download_size, spec))
    return [spec for _, spec in sorted(sizes, key=lambda pair: -pair[0])]


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Write a script of several lines as a block."""
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _dumped(key: str, value: object) -> str:
    is_short = isinstance(value, list | dict) and len(str(value)) < 90 and key != "run"
    text = yaml.dump(
        {key: value},
        Dumper=_Dumper,
        default_flow_style=None if is_short else False,
        allow_unicode=True,
        width=1 << 20,
        sort_keys=False,
    )
    return text.rstrip()

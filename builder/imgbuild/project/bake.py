"""What CI builds from: bake.hcl and its contexts, for builders with no imgbuild, and the matrix of images."""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

import imgbuild
from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.host.files import Json, rewrite, shipped
from imgbuild.host.platforms import PLATFORMS
from imgbuild.host.progress import warn
from imgbuild.image.folders import Files, context_drift, write_context
from imgbuild.image.recipe import SECRET_IDS
from imgbuild.image.render import render_context
from imgbuild.lock import Lock
from imgbuild.oci.reference import image_tag
from imgbuild.solve.update import ensure_lock
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.model import Spec

_BAKE_FILE = "bake.hcl"
_CONTEXTS = "contexts"
_DEFAULT_FILE = "docker-bake.hcl"
"""The name that buildx looks for; it is a link to _BAKE_FILE."""
_MARK = "# Written by `imgbuild bake`"
_RUNNER_ARCHITECTURES = {"amd64": "x64", "arm64": "arm64"}


def render_template(name: str, **values: object) -> str:
    """Render one of the templates beside this file."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=name.endswith(".html.j2"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(values)


@dataclass(frozen=True)
class _Target:
    name: str
    spec: Spec
    lock: Lock
    platform: str

    @property
    def prefix(self) -> str:
        # The shared tools/ folder has that name already.
        return "_tools/" if self.name == "tools" else f"{self.name}/"

    @property
    def tag_suffix(self) -> str:
        return image_tag(self.spec.name, self.platform).rpartition(":latest")[2]


def write_bake(specs: Sequence[Spec], root: Path, context: Context) -> list[str]:
    """Write bake.hcl and the contexts, and return the names of the targets."""
    bake_file, link = root / _BAKE_FILE, root / _DEFAULT_FILE
    if bake_file.exists() and not bake_file.read_bytes().startswith(_MARK.encode()):
        raise BadInput(f"{bake_file} exists, and imgbuild did not write it", "Move it out of the way.")
    targets = _targets(specs, context, locked=False)
    write_context(_contexts(targets, context), root / _CONTEXTS)
    rewrite(bake_file, _hcl(targets))
    if not link.is_symlink() and not link.exists():
        link.symlink_to(_BAKE_FILE)
    elif link.resolve() != bake_file.resolve():
        warn(f"{_DEFAULT_FILE} is your own, so pass `-f {_BAKE_FILE}` to buildx")
    return [target.name for target in targets]


def check_bake(specs: Sequence[Spec], root: Path, context: Context) -> list[str]:
    """Refuse if `write_bake` would change a file, and return the names of the targets."""
    targets, bake_file = _targets(specs, context, locked=True), root / _BAKE_FILE
    drift = [] if bake_file.exists() and bake_file.read_bytes() == _hcl(targets).encode() else [_BAKE_FILE]
    drift += [] if (root / _DEFAULT_FILE).exists() else [_DEFAULT_FILE]
    drift += [f"{_CONTEXTS}/{path}" for path in context_drift(_contexts(targets, context), root / _CONTEXTS)]
    if drift:
        listed = [*drift[:10], f"and {len(drift) - 10} more"] if len(drift) > 11 else drift
        raise Refused(
            "these files differ from what the specs, locks and templates give:\n  " + "\n  ".join(listed),
            f"Run `imgbuild bake` and commit the result. Files of your own do not belong in {_CONTEXTS}/.",
        )
    return [target.name for target in targets]


def _hcl_string(text: str) -> str:
    r"""Quote text for HCL.

    HCL has JSON's escapes but for \b and \f, and reads ${ and %{ as the start of a template.
    """
    escaped = "".join(
        json.dumps(char, ensure_ascii=False)[1:-1] if char >= " " else f"\\u{ord(char):04x}" for char in text
    )
    # Doubling the sign is not enough: HCL would misread the $$${ that $${ then becomes.
    return '"' + re.sub(r"(?<=[$%])\{", r"\\u007b", escaped) + '"'


def _bake_name(name: str) -> str:
    return name.replace(".", "_")


def _targets(specs: Sequence[Spec], context: Context, *, locked: bool) -> list[_Target]:
    targets: dict[str, _Target] = {}
    for spec in sorted(specs, key=lambda spec: spec.name):
        lock = ensure_lock(spec, locked=locked, context=context)
        for platform in spec.platforms:
            suffix = f"-{PLATFORMS[platform].architecture}" if len(spec.platforms) > 1 else ""
            target = _Target(_bake_name(spec.name) + suffix, spec, lock, platform)
            if other := targets.get(target.name):
                raise BadInput(
                    f"{other.spec.name} and {spec.name} would both be the bake target {target.name}",
                    "Rename one of the two specs.",
                )
            targets[target.name] = target
    return list(targets.values())


def _contexts(targets: Sequence[_Target], context: Context) -> Files:
    files: Files = {}
    for target in targets:
        files |= render_context(
            target.spec, target.lock, target.prefix, target.platform, indexes=lambda: context.indexes
        )
    return files


def _groups(targets: Sequence[_Target]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for target in targets:
        stack = target.lock.platforms[target.platform]
        kinds = (target.spec.flavor, f"cuda{stack.cuda.partition('.')[0]}", *stack.frameworks)
        names = ["default", _bake_name(target.spec.name), *(f"all-{kind}" for kind in kinds)]
        for group in dict.fromkeys(names):
            groups.setdefault(group, []).append(target.name)
    taken = {target.name for target in targets}
    return {group: members for group, members in sorted(groups.items()) if group not in taken}


def _hcl(targets: Sequence[_Target]) -> str:
    return render_template(
        "bake.hcl.j2",
        mark=_MARK,
        contexts=_CONTEXTS,
        targets=targets,
        groups=_groups(targets),
        secrets={f"SECRET_{name.upper().replace('-', '_')}": name for name in SECRET_IDS},
        string=_hcl_string,
    )


def ci_matrix(specs: Sequence[Spec], changed_since: str | None = None, runners: Sequence[str] = ()) -> Json:
    """List the images to build, in the shape of a GitHub Actions `strategy.matrix`.

    `runners` names the GPUs that there are runners for. An image with no `tested_on` gets one that it serves.
    """
    # For a branch's first push GitHub names a revision of zeros.
    if changed_since and changed_since.strip("0"):
        changed = _changed_files(changed_since)
        specs = [
            spec
            for spec in specs
            if any(file.is_relative_to(path) for path in _inputs(spec) for file in changed)
        ]
    return {"include": [_entry(spec, list(map(gpu_architecture, runners))) for spec in specs]}


def _entry(spec: Spec, offered: Sequence[str]) -> Json:
    architectures = list(dict.fromkeys(map(gpu_architecture, spec.tested_on)))
    runners = []
    for platform in spec.platforms:
        labels = ["self-hosted", _RUNNER_ARCHITECTURES[PLATFORMS[platform].architecture], "gpu"]
        runners += [[*labels, it] for it in architectures] or [labels + _served(spec, platform, offered)]
    return {
        "name": spec.name,
        "platforms": list(spec.platforms),
        "tested_on": architectures,
        "runners": runners,
    }


def _served(spec: Spec, platform: str, offered: Sequence[str]) -> list[str]:
    if not offered:
        return []
    claimed = ensure_lock(spec, locked=True).platforms[platform].gpus
    # With none, the job waits for a runner that could prove the image.
    return [next((it for it in offered if it in claimed), claimed[-1] if claimed else offered[0])]


def _inputs(spec: Spec) -> Iterator[Path]:
    """Return the files and folders whose change can change the image."""
    paths = [spec.path, spec.lock_path, shipped("templates"), Path(imgbuild.__file__).parent]
    paths += [package.wheel or package.origin.file for package in spec.packages]
    paths += [*spec.requirement_files, *spec.certificate_files]
    paths += [it.address.path for it in spec.packages if it.address and it.address.start]
    paths += [copy.source for copy in (*spec.copy, *spec.probe_files)]
    paths += [path for files in spec.setup_files for path in files.values()]
    if spec.template:
        paths.append(spec.template)
    yield from (path.resolve() for path in paths)
    if spec.parent:
        yield from _inputs(spec.parent)


def _changed_files(revision: str) -> list[Path]:
    """List the files that differ between `revision` and the working tree, untracked ones included."""
    root = Path(_git("rev-parse", "--show-toplevel").rstrip("\n"))
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    names = _git("-C", str(root), "diff", "--name-only", "--no-renames", "-z", commit, "--")
    names += _git("-C", str(root), "ls-files", "--others", "--exclude-standard", "-z")
    return [(root / name).resolve() for name in names.split("\0") if name]


def _git(*arguments: str) -> str:
    try:
        result = subprocess.run(["git", *arguments], capture_output=True)
    except FileNotFoundError:
        raise SurroundingsError("--changed-since needs git", "Install it.") from None
    if result.returncode:
        raise BadInput(
            f"cannot compare with that revision: git says {os.fsdecode(result.stderr).strip()!r}",
            "Run this in a git repository that has the revision; in CI, fetch the whole history.",
        )
    return os.fsdecode(result.stdout)

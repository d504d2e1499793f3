"""bake.hcl and the contexts that it builds, for BuildKit builders that have no imgbuild."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild import render
from imgbuild.catalog.templating import render_template
from imgbuild.errors import BadInput, Refused
from imgbuild.files import rewrite
from imgbuild.lock.model import Lock
from imgbuild.progress import warn
from imgbuild.solve import ensure_lock
from imgbuild.spec.model import Spec

BAKE_FILE = "bake.hcl"
CONTEXTS = "contexts"
_DEFAULT_FILE = "docker-bake.hcl"
"""The name that buildx looks for; it is a link to BAKE_FILE."""
_MARK = "# Written by `imgbuild bake`"

_Files = dict[str, bytes | Path]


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
        return render.image_tag(self.spec.name, self.platform).rpartition(":latest")[2]


def write_bake(specs: Sequence[Spec], root: Path) -> list[str]:
    """Write bake.hcl and the contexts, and return the names of the targets."""
    bake_file, link = root / BAKE_FILE, root / _DEFAULT_FILE
    if bake_file.exists() and not bake_file.read_bytes().startswith(_MARK.encode()):
        raise BadInput(f"{bake_file} exists, and imgbuild did not write it", "Move it out of the way.")
    targets = _targets(specs, locked=False)
    render.write_context(_contexts(targets), root / CONTEXTS)
    rewrite(bake_file, _hcl(targets))
    if not link.is_symlink() and not link.exists():
        link.symlink_to(BAKE_FILE)
    elif link.resolve() != bake_file.resolve():
        warn(f"{_DEFAULT_FILE} is your own, so pass `-f {BAKE_FILE}` to buildx")
    return [target.name for target in targets]


def check_bake(specs: Sequence[Spec], root: Path) -> list[str]:
    """Refuse if `write_bake` would change a file, and return the names of the targets."""
    targets, bake_file = _targets(specs, locked=True), root / BAKE_FILE
    drift = [] if bake_file.exists() and bake_file.read_bytes() == _hcl(targets).encode() else [BAKE_FILE]
    drift += [] if (root / _DEFAULT_FILE).exists() else [_DEFAULT_FILE]
    drift += [f"{CONTEXTS}/{path}" for path in render.context_drift(_contexts(targets), root / CONTEXTS)]
    if drift:
        listed = [*drift[:10], f"and {len(drift) - 10} more"] if len(drift) > 11 else drift
        raise Refused(
            "these files differ from what the specs, locks and templates give:\n  " + "\n  ".join(listed),
            f"Run `imgbuild bake` and commit the result. Files of your own do not belong in {CONTEXTS}/.",
        )
    return [target.name for target in targets]


def hcl_string(text: str) -> str:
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


def _targets(specs: Sequence[Spec], *, locked: bool) -> list[_Target]:
    targets: dict[str, _Target] = {}
    for spec in sorted(specs, key=lambda spec: spec.name):
        lock = ensure_lock(spec, locked=locked)
        for platform in spec.platforms:
            suffix = f"-{platform.split('/')[1]}" if len(spec.platforms) > 1 else ""
            target = _Target(_bake_name(spec.name) + suffix, spec, lock, platform)
            if other := targets.get(target.name):
                raise BadInput(
                    f"{other.spec.name} and {spec.name} would both be the bake target {target.name}",
                    "Rename one of the two specs.",
                )
            targets[target.name] = target
    return list(targets.values())


def _contexts(targets: Sequence[_Target]) -> _Files:
    files: _Files = {}
    for target in targets:
        files |= render.render_context(target.spec, target.lock, target.prefix, target.platform)
    return files


def _groups(targets: Sequence[_Target]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for target in targets:
        stack = target.lock.platforms[target.platform]
        kinds = (target.spec.flavor, f"cuda{stack.cuda.partition('.')[0]}", *stack.frameworks)
        for group in dict.fromkeys(
            ("default", _bake_name(target.spec.name), *(f"all-{kind}" for kind in kinds))
        ):
            groups.setdefault(group, []).append(target.name)
    taken = {target.name for target in targets}
    return {group: members for group, members in sorted(groups.items()) if group not in taken}


def _hcl(targets: Sequence[_Target]) -> str:
    return render_template(
        "bake.hcl.j2",
        mark=_MARK,
        contexts=CONTEXTS,
        targets=targets,
        groups=_groups(targets),
        secrets={f"SECRET_{name.upper().replace('-', '_')}": name for name in render.SECRET_IDS},
        string=hcl_string,
    )

"""Writes a repair's constraints into the spec, and its lock beside it."""

from collections.abc import Sequence
from dataclasses import replace

import yaml
from packaging.requirements import Requirement

from imgbuild.errors import BadInput
from imgbuild.files import rewrite
from imgbuild.lock import write_lock
from imgbuild.lock.digest import spec_digest
from imgbuild.lock.model import Lock
from imgbuild.spec import load_spec
from imgbuild.spec.editing import with_entries
from imgbuild.spec.model import Package, Spec


def with_holds(spec: Spec, constraints: Sequence[str]) -> Spec:
    origin = spec.origin("constraints")
    added = (Package(Requirement(text).name, text, origin) for text in constraints)
    return replace(spec, constraints=(*spec.constraints, *added))


def save_repair(spec: Spec, constraints: Sequence[str], lock: Lock) -> Spec:
    """Edit the spec so that it is what `lock` was solved for, or leave both files as they are."""
    names = {Requirement(text).name for text in constraints}
    # A spec's own entry replaces its parent's for that package, which must go on holding.
    inherited = [
        it.requirement for it in spec.constraints if it.name in names and it.origin.file != spec.path
    ]
    entries = [*inherited, *constraints]
    path = spec.path
    before = path.read_bytes()
    try:
        rewrite(path, with_entries(before, "constraints", entries))
        saved = load_spec(spec.path)
        if spec_digest(saved) != lock.spec_digest:
            raise BadInput("the spec is no longer the one that was repaired")
        write_lock(spec.lock_path, lock)
    except BaseException as error:
        if path.read_bytes() != before:
            rewrite(path, before)
        if not isinstance(error, BadInput | yaml.YAMLError | OSError):
            raise
        raise BadInput(
            f"the imports pass with more constraints, which cannot be written into {spec.path}",
            f"Add them yourself:\n  constraints: [{', '.join(entries)}]",
        ) from None
    return saved

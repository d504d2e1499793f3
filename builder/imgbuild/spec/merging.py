"""From one file's keys and its parent to a Spec."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from imgbuild.check.nvidia import DEFAULT_LIBRARIES
from imgbuild.spec import limits
from imgbuild.spec.certificates import read_certificates
from imgbuild.spec.conda import conda_name
from imgbuild.spec.document import MERGES, SUFFICIENT, Merge, check_keys, check_values
from imgbuild.spec.finding import find_spec, image_name
from imgbuild.spec.model import Exemption, Healthcheck, Origin, Package, SourceSettings, Spec
from imgbuild.spec.models import merged_models
from imgbuild.spec.packages import existing_file, listed_packages, listed_ranges
from imgbuild.spec.projects.hosts import USUAL_PYTHON
from imgbuild.spec.projects.needs import Needs
from imgbuild.spec.projects.pip_options import ALL
from imgbuild.spec.projects.reading import read_requirements
from imgbuild.spec.published import Heritage, Wanted, cached_parent, is_reference
from imgbuild.spec.reading import Node, read_keys
from imgbuild.spec.text import Invalid, SpecError, gathering
from imgbuild.spec.walking import checked_copy, named_files, probe_file, without

# In these lists a repeated entry means something.
_ORDERED = ("setup", "run", "entrypoint", "cmd")


def read_spec(
    path: Path,
    problems: list[SpecError],
    find_parent: Callable[[Wanted], Heritage] = cached_parent,
    children: tuple[Path, ...] = (),
) -> Spec:
    """Read a spec as far as it can be read. It is whole only if `problems` stays empty."""
    name = path.stem
    with gathering(problems, Origin(path, 1)):
        name = image_name(path.stem)
    before = len(problems)
    nodes = check_keys(read_keys(path, problems), path, problems)
    keys = check_values(nodes, path, problems)
    origins = {key: Origin(path, node.line) for key, node in nodes.items()}
    if len(problems) == before and not any(map(keys.get, SUFFICIENT)):
        message = "a spec needs `cuda`, `packages` or `extends`"
        problems.append(SpecError(Origin(path, 1), message, "Add one, such as `cuda: 12.1`."))

    parent, inherited, chain = None, Spec(name, path), (*children, path)
    extends, key_file = keys.pop("extends", ""), keys.pop("extends_key", "")
    if is_reference(extends):
        with gathering(problems, origins.get("extends_key", origins["extends"]), "extends_key"):
            wanted = Wanted(extends, existing_file(key_file, path.parent) if key_file else None, chain)
            inherited = find_parent(wanted).spec(inherited, origins["extends"])
    elif key_file:
        message = "extends_key: only a published parent has a signature"
        problems.append(SpecError(origins["extends_key"], message, "Remove it, or extend REGISTRY/REPO:TAG."))
    elif extends:
        with gathering(problems, origins["extends"], "extends"):
            parent = read_spec(_parent_file(extends, chain), problems, find_parent, chain)
            inherited = replace(parent, optional_platforms=())
    problems += _against_published(inherited, keys, origins)
    if not keys.get("platforms"):
        keys.pop("platforms", None)

    needs = Needs(problems, python=keys.get("python") or inherited.python or USUAL_PYTHON)
    _read_packages(keys, nodes, path, needs)
    changes = _from_project_files(needs, keys, inherited)
    for key in ("packages", "constraints", "overrides"):
        own = getattr(needs, key)
        replaced = {package.name for package in own}
        kept = (package for package in getattr(inherited, key) if package.name not in replaced)
        changes[key] = (*kept, *dict.fromkeys(own))

    own_conda = keys.pop("conda", [])
    replaced = set(map(conda_name, own_conda))
    changes["conda"] = (*(it for it in inherited.conda if conda_name(it) not in replaced), *own_conda)

    # Two specs' `certs/` are one entry only if they are one folder.
    copies = {copy.source: copy for copy in inherited.copy}
    for source, target in keys.pop("copy", {}).items():
        with gathering(problems, Origin(path, nodes["copy"].line_of(source)), "copy"):
            copy = checked_copy(source, target, path.parent, keys.get("workdir", inherited.workdir))
            copies[copy.source] = copy
    changes["probe_files"] = inherited.probe_files
    for at, source in enumerate(keys.pop("probe_files", [])):
        with gathering(problems, Origin(path, nodes["probe_files"].line_of(at)), "probe_files"):
            changes["probe_files"] += (probe_file(source, path.parent),)
    changes["copy"] = tuple(without(it, changes["probe_files"]) for it in copies.values())
    named = (named_files(step, path.parent) for step in keys.get("setup", ()))
    changes["setup_files"] = (*inherited.setup_files, *named)

    if "models" in keys:
        with gathering(problems, origins["models"], "models"):
            changes["models"] = merged_models(inherited.models, keys.pop("models"))
    for at, text in enumerate(keys.pop("certificates", [])):
        with gathering(problems, Origin(path, nodes["certificates"].line_of(at)), "certificates"):
            known = changes.get("certificates", inherited.certificates)
            changes["certificates"] = tuple(dict.fromkeys([*known, *read_certificates(text, path.parent)]))
            files = changes.get("certificate_files", inherited.certificate_files)
            changes["certificate_files"] = (*files, existing_file(text, path.parent))
    if "healthcheck" in keys:
        changes["healthcheck"] = _healthcheck(**keys.pop("healthcheck"))
    if keys.get("service_probes") and not (inherited.healthcheck or "healthcheck" in nodes):
        remedy = "Add one, such as `healthcheck: curl -f localhost:8000/health`."
        message = "service_probes: they wait for the `healthcheck`, and there is none"
        problems.append(SpecError(origins["service_probes"], message, remedy))

    keys["source"] = {name: _source_settings(**entry) for name, entry in keys["source"].items()}
    exceptions = keys.get("vulnerability_exceptions", {})
    keys["vulnerability_exceptions"] = {name: Exemption(**entry) for name, entry in exceptions.items()}

    if "template" in keys:
        with gathering(problems, origins["template"], "template"):
            changes["template"] = existing_file(keys.pop("template"), path.parent).resolve()

    for key, value in keys.items():
        field = "search_path" if key == "path" else key
        changes[field] = _merged(key, getattr(inherited, field), value)
    return replace(
        inherited, name=name, path=path, parent=parent, origins=inherited.origins | origins, **changes
    )


def _against_published(
    inherited: Spec, keys: dict[str, Any], origins: dict[str, Origin]
) -> Iterator[SpecError]:
    """Refuse what only another parent could give. Its libraries stay, so a child's are added to them."""
    if not (parent := inherited.published):
        return
    for key in ("base", "python"):
        if keys.get(key, getattr(inherited, key)) != getattr(inherited, key):
            message = f"{key}: {parent.pin.reference} has {getattr(inherited, key)}, which a child must keep"
            yield SpecError(origins[key], message, "Remove this line, or extend another image.")
    for key in ("platforms", "optional_platforms"):
        if lacking := [it for it in keys.get(key, ()) if it not in parent.configs]:
            message = f"{key}: {parent.pin.reference} is not published for {lacking[0]}"
            yield SpecError(origins[key], message, f"It has {', '.join(parent.configs)}.")
    if "libraries" in keys:
        own = DEFAULT_LIBRARIES if inherited.libraries is None else inherited.libraries
        keys["libraries"] = [*own, *keys["libraries"]]


def _from_project_files(needs: Needs, keys: dict[str, Any], inherited: Spec) -> dict[str, Any]:
    """Return the fields that only `requirements` sets, and add to `keys` what the spec leaves unsaid."""
    indexes, listed = keys.get("indexes", {}), {it.name for it in needs.packages}
    routes = [*needs.routes, *(it for it in inherited.routes if it.name not in listed)]
    keys["indexes"] = needs.indexes | indexes
    builds = {name: entry | {"takes_wheel": True} for name, entry in needs.builds.items()}
    insisted = {name: needs.builds.get(name, {}) for name in sorted(needs.from_source)}
    keys["source"] = builds | insisted | keys.get("source", {})
    if day := needs.cutoffs.pop(ALL, ""):
        keys.setdefault("as_of", day)
    only_binary = ("*" if name == ALL else name for name in sorted(needs.only_binary))
    return {
        "more_indexes": tuple(dict.fromkeys([*needs.more_indexes, *inherited.more_indexes])),
        "routes": tuple(
            it for it in dict.fromkeys(routes) if not any(map(partial(fnmatchcase, it.name), indexes))
        ),
        "requirement_files": (*inherited.requirement_files, *needs.files),
        "stale_lock": needs.stale_lock or inherited.stale_lock,
        "left_out": tuple(dict.fromkeys(needs.left_out)),
        "supports": (*inherited.supports, *needs.supports),
        "cutoffs": inherited.cutoffs | needs.cutoffs,
        "only_binary": tuple(only_binary),
    }


def _merged(key: str, old: Any, new: Any) -> Any:
    if MERGES[key] is Merge.BY_KEY:
        return old | new
    if not isinstance(new, list):
        return new
    items = (*old, *new) if MERGES[key] is Merge.APPEND else new
    return tuple(items if key in _ORDERED else dict.fromkeys(items))


def _source_settings(**entry: Any) -> SourceSettings:
    return SourceSettings(
        entry.get("env", {}),
        tuple(entry.get("apt", ())),
        tuple(entry.get("requires", ())),
        entry["cuda"] == "true" if "cuda" in entry else None,
        int(entry["timeout"]) if "timeout" in entry else None,
        entry.get("takes_wheel", False),
    )


def _healthcheck(command: list[str], retries: str = "0", **times: str) -> Healthcheck:
    return Healthcheck(tuple(command), {key: int(it) for key, it in times.items() if int(it)}, int(retries))


def _parent_file(reference: str, chain: tuple[Path, ...]) -> Path:
    parent = find_spec(reference, child=chain[-1])
    if parent in chain:
        cycle = " -> ".join(path.stem for path in (*chain[chain.index(parent) :], parent))
        raise Invalid(f"these specs form a cycle: {cycle}", "Make one of them extend another spec, or none.")
    if len(chain) > limits.EXTENDS_DEPTH:
        raise Invalid(f"the chain is over the limit of {limits.EXTENDS_DEPTH} parents", "Join some of them.")
    return parent


def _read_packages(keys: dict[str, Any], nodes: dict[str, Node], path: Path, needs: Needs) -> None:
    def entries(key: str) -> list[tuple[str, Origin]]:
        return [(text, Origin(path, nodes[key].line_of(at))) for at, text in enumerate(keys.pop(key, []))]

    is_list = "packages" in nodes and isinstance(nodes["packages"].value, list)
    problems = needs.problems
    needs.packages += listed_packages(entries("packages"), problems, is_list=is_list)
    for name, origin in entries("requirements"):
        with needs.reading_entry(name):
            read_requirements(name, origin, needs)
    needs.constraints += listed_ranges("constraints", entries("constraints"), problems)
    overrides = listed_ranges("overrides", entries("overrides"), problems)
    needs.overrides += overrides
    for override in overrides:
        needs.packages = [it if it.origin.file == path else _overruled(it, override) for it in needs.packages]
    needs.packages = [
        replace(it, address=replace(it.address, spec_folder=path.parent)) if it.address else it
        for it in needs.packages
    ]


def _overruled(line: Package, override: Package) -> Package:
    """Give a line of a project's file the range of an override that rules it out."""
    if line.name != override.name or line.address or line.wheel:
        return line
    own, new = Requirement(line.requirement), Requirement(override.requirement)
    if new.marker or not (own.specifier & new.specifier).is_unsatisfiable():
        return line
    own.specifier = new.specifier
    return replace(line, requirement=str(own), origin=override.origin, hashes=())

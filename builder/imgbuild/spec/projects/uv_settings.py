"""What [tool.uv] says about indexes, limits and builds. Each key is used, or listed as left out."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from packaging.utils import canonicalize_name

from imgbuild.spec import values
from imgbuild.spec.credentials import is_credential
from imgbuild.spec.model import Origin
from imgbuild.spec.packages import parse_package
from imgbuild.spec.projects.needs import Needs
from imgbuild.spec.projects.pip_files import use_formats, use_indexes
from imgbuild.spec.projects.pip_options import ALL, Install
from imgbuild.spec.projects.pyproject import Pyproject, by_name
from imgbuild.spec.text import Invalid

_USED = """
    sources no-sources workspace managed package conflicts dev-dependencies index index-url extra-index-url
    find-links no-index constraint-dependencies override-dependencies exclude-dependencies dependency-metadata
    exclude-newer exclude-newer-package prerelease no-binary no-binary-package no-build no-build-package
    extra-build-variables extra-build-dependencies build-backend
"""
# These are about uv itself, the developer's own environment or publishing. Every build here sees the stack.
_NO_EFFECT = """
    required-version cache-dir cache-keys no-cache link-mode compile-bytecode python-preference offline
    python-downloads python-install-mirror preview preview-features native-tls system-certs concurrent-builds
    concurrent-downloads concurrent-installs publish-url check-url trusted-publishing add-bounds upgrade
    upgrade-package reinstall reinstall-package keyring-provider no-build-isolation no-build-isolation-package
    environments required-environments fork-strategy dependency-groups default-groups audit
"""
# A lock has their outcome.
_RESOLVING = "resolution index-strategy prerelease-package no-sources-package torch-backend pip"
_REASONS = {
    "pip": "only `uv pip` reads it",
    "resolution": "the newest releases that fit are taken",
    "index-strategy": "a package comes from the first index that has it",
    "config-settings": "a build takes only the settings under `source`",
    "config-settings-package": "a build takes only the settings under `source`",
    "build-constraint-dependencies": "a build takes only the `requires` under `source`",
    "allow-insecure-host": "it belongs in your own pip or uv configuration",
}


def read_uv_settings(project: Pyproject, chosen: Collection[str], *, is_locked: bool) -> None:
    root, needs = project.root, project.needs
    _read_limits(root, is_locked)
    _read_indexes(root)
    for name in by_name(root.uv.get("sources", {}) | project.uv.get("sources", {})):
        project.route(name, chosen)
    _read_builds(root)
    if not is_locked:
        _read_releases(root)

    known = f"{_USED} {_NO_EFFECT} {_RESOLVING if is_locked else ''}".split()
    for key in (key for key in root.uv if key not in known):
        reason = _REASONS.get(key, "imgbuild has nothing like it")
        needs.leave_out(root.origin_of_key(key), f"tool.uv.{key}, since {reason}")
    if (beside := root.path.with_name("uv.toml")).is_file():
        what = "all but its indexes, which count as your own configuration; move the rest to [tool.uv]"
        needs.leave_out(Origin(beside, 1), what)


def _read_limits(project: Pyproject, is_locked: bool) -> None:
    needs, uv = project.needs, project.uv
    for key, found, ending in (
        ("constraint-dependencies", needs.constraints, ""),
        ("override-dependencies", needs.overrides, ""),
        # An override that never applies removes its package.
        ("exclude-dependencies", needs.overrides, " ; python_version < '0'"),
    ):
        for entry in uv.get(key, []):
            if isinstance(entry, str):
                with needs.noting(origin := project.origin(entry)):
                    found.append(parse_package(entry + ending, origin))
            elif is_locked:
                _without_dependencies(entry["package"]["name"], needs)
            else:
                what = f"the entry of {key} for what {entry['package']['name']} needs"
                needs.leave_out(
                    project.origin_of_key(key), f"{what}, since `overrides` hold for every package"
                )
    for entry in uv.get("dependency-metadata", []):
        origin = project.origin_of_key("dependency-metadata")
        if not _without_dependencies(entry["name"], needs):
            if not is_locked:
                needs.leave_out(origin, f"the metadata of {entry['name']}, since it is no direct dependency")
        elif not is_locked:
            stated = (parse_package(line, origin) for line in entry.get("requires-dist", []))
            needs.packages += [
                replace(it, is_direct=False) for it in stated if "extra ==" not in it.requirement
            ]


def _without_dependencies(name: str, needs: Needs) -> bool:
    """Set aside what a package declares, and tell whether it is listed at all."""
    name = canonicalize_name(name)
    needs.packages[:] = [replace(it, no_deps=True) if it.name == name else it for it in needs.packages]
    return any(it.name == name for it in needs.packages)


def _read_indexes(project: Pyproject) -> None:
    needs, uv = project.needs, project.uv
    indexes = sorted(uv.get("index", []), key=lambda index: bool(index.get("default")))
    for index in (index for index in indexes if not index.get("explicit")):
        needs.add_index(index["url"], "links" if index.get("format") == "flat" else "first", project.folder)
    needs.is_closed |= any(index.get("default") for index in indexes)
    older = Install(
        first_indexes=uv.get("extra-index-url", []),
        index_url=uv.get("index-url", ""),
        find_links=uv.get("find-links", []),
        no_index=uv.get("no-index", False),
    )
    use_indexes(older, project.folder, needs)


def _read_releases(project: Pyproject) -> None:
    needs, uv = project.needs, project.uv
    times = by_name(uv.get("exclude-newer-package", {}))
    for name, time in (({ALL: uv["exclude-newer"]} if "exclude-newer" in uv else {}) | times).items():
        needs.cut_off(name, time, project.origin_of_key("exclude-newer"))
    if uv.get("prerelease") == "allow":
        needs.pre.add(ALL)


def _read_builds(project: Pyproject) -> None:
    needs, uv = project.needs, project.uv

    def names(key: str) -> set[str]:
        return {ALL} if uv.get(key) else set(map(canonicalize_name, uv.get(f"{key}-package", [])))

    use_formats(Install(no_binary=names("no-binary"), only_binary=names("no-build")), needs)
    for name, entries in by_name(uv.get("extra-build-dependencies", {})).items():
        lines = [it if isinstance(it, str) else it["requirement"] for it in entries]
        with needs.noting(project.origin_of_key("extra-build-dependencies")):
            needs.builds.setdefault(name, {})["requires"] = list(map(values.build_requirement, lines))
    for name, variables in by_name(uv.get("extra-build-variables", {})).items():
        for variable, value in variables.items():
            _add_variable(name, variable, value, project.origin_of_key(variable), needs)


def _add_variable(name: str, variable: str, value: Any, origin: Origin, needs: Needs) -> None:
    try:
        if is_credential(variable, value):
            raise Invalid("it may be a secret")
        if variable.endswith("SKIP_CUDA_BUILD"):
            raise Invalid("a build here can download no kernels, and so compiles them")
        entry = {values.build_variable(variable): values.single_line(value)}
    except Invalid as fault:
        needs.leave_out(origin, f"{variable} for the build of {name}, since {fault.cause}")
    else:
        needs.builds.setdefault(name, {}).setdefault("env", {}).update(entry)

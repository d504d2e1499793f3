"""Adds what one `pip install` asks for to a spec. As with pip, a later pin replaces an earlier one."""

import re
from collections.abc import Iterable
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgbuild.host.platforms import AMD64
from imgbuild.project.findings import Findings, from_images
from imgbuild.spec import values
from imgbuild.spec.credentials import masked
from imgbuild.spec.model import Origin
from imgbuild.spec.packages import parse_package
from imgbuild.spec.projects.hosts import USUAL_PYTHON, Host
from imgbuild.spec.projects.needs import ANY_PRE_RELEASE, Needs
from imgbuild.spec.projects.pip_options import ALL, Install
from imgbuild.spec.projects.reading import read_requirements
from imgbuild.spec.text import Invalid

_INSTALLERS = re.compile(
    r"pip|wheel|uv|poetry(-.*)?|pipenv|pdm|pipx|virtualenv|pip-tools|openmim|nvidia-pyindex"
)
_TORCH_INDEX = re.compile(r"(https?://[^/]+/(?:whl|pytorch-wheels))(?:/(cu\d+|cpu))?(/torch\w*(\.html)?)?/?")
_MIRROR = re.compile(r"mirror|tuna|douban|//pypi\.(python\.)?org")
_NO_DEPS = " --no-deps"


def add_install(found: Findings, install: Install, where: str) -> None:
    """Paths start from the project's folder, and one among the requirements starts with a dot."""
    upgrades = "--upgrade" in install.no_effect
    named = []
    for text in install.requirements:
        if entry := _entry(found, text, where):
            entry += _NO_DEPS if install.no_deps else ""
            if requirement := _named(entry):
                named.append(requirement)
                _replace_earlier(found, [requirement], where, upgrades=upgrades)
            else:
                _replace_by_pins(found, entry, where)
            _add_entry(found, "packages", entry)
    for name in install.files:
        chosen = ",".join(it for it in (*install.extras, *install.groups) if it != ALL)
        entry = from_images(name) + (f"[{chosen}]" if chosen and name.endswith((".toml", ".lock")) else "")
        entry += _NO_DEPS if install.no_deps else " --pre" if ALL in install.pre else ""
        _replace_by_pins(found, entry, where)
        _add_entry(found, "requirements", entry)
    for key, names in (("constraints", install.constraint_files), ("overrides", install.override_files)):
        for pin in _pins(found, map(from_images, names)):
            found.add(key, f"{pin.name}{pin.specifier}" + (f"; {pin.marker}" if pin.marker else ""))
    for name in (canonicalize_name(it.name) for it in named):
        if install.pre & {ALL, name}:
            found.add("constraints", name + ANY_PRE_RELEASE)
        if install.no_binary & {ALL, name}:
            found.keys.setdefault("source", {}).setdefault(name, {})
    if time := install.exclude_newer.get(ALL):
        with suppress(Invalid):
            found.keys["as_of"] = values.day(time[:10])
    _add_indexes(found, install, named, where)
    found.left += [f"{where}: {it}" for it in install.left_out]


def remove_packages(found: Findings, names: Iterable[str], where: str) -> None:
    """Follow a `pip uninstall`."""
    for name in map(canonicalize_name, names):
        if not _remove(found, [it for it in found.keys.get("packages", ()) if _name_of(it) == name]):
            found.left.append(
                f"{where}: the removal of {name}, which stays if a file or a package asks for it"
            )
        found.preferred.pop(name, None)


def _entry(found: Findings, text: str, where: str) -> str | None:
    """Spell a requirement for `packages`. None if it is not needed, or cannot be used."""
    if text.startswith("."):
        path, bracket, extras = text.partition("[")
        text = from_images(path) + bracket + extras
    if masked(text) != text:
        found.left.append(f"{where}: {masked(text)}, which has a login; put that in ~/.netrc")
        return None
    try:
        package = parse_package(re.sub(r"^\.\.", ".", text), _origin(found), found.folder)
    except Invalid as fault:
        found.left.append(f"{where}: a requirement, since {fault.message}")
        return None
    if _INSTALLERS.fullmatch(package.name) or text == "setuptools":
        return None
    # The spec is for a GPU.
    return re.sub(r"^(torch\w*==[\d.]+)\+cpu$", r"\1", text)


def _origin(found: Findings) -> Origin:
    return Origin(found.folder / "spec", 1)


def _named(entry: str) -> Requirement | None:
    text = entry.removesuffix(_NO_DEPS)
    egg = re.fullmatch(r"\S+://\S+[#&]egg=([\w.-]+)\S*", text)
    try:
        return Requirement(f"{egg[1]} @ {text}" if egg else text)
    except InvalidRequirement:
        return None


def _name_of(entry: str) -> str:
    return canonicalize_name(it.name) if (it := _named(entry)) else ""


def _add_entry(found: Findings, key: str, entry: str) -> None:
    """A file or a folder that is named twice gets one entry, with the extras of both."""
    entries, pattern = found.keys.get(key, []), r"(\.\.[^[ ]*)(?:\[(.*)\])?"
    new = re.fullmatch(pattern, entry.removesuffix(_NO_DEPS))
    for at, text in enumerate(entries):
        if new and (old := re.fullmatch(pattern, text.removesuffix(_NO_DEPS))) and old[1] == new[1]:
            extras = ",".join(dict.fromkeys(re.findall(r"[\w.-]+", f"{old[2] or ''} {new[2] or ''}")))
            suffix = _NO_DEPS if text.endswith(_NO_DEPS) and entry.endswith(_NO_DEPS) else ""
            entries[at] = new[1] + (f"[{extras}]" if extras else "") + suffix
            return
    whole = (it for it in entries if ";" not in it and not it.endswith(_NO_DEPS))
    if not re.fullmatch(r"\w[\w.-]*", entry) or _name_of(entry) not in map(_name_of, whole):
        found.add(key, entry)


def _replace_by_pins(found: Findings, entry: str, where: str) -> None:
    """Let what a file or a folder requires replace earlier entries. A bare name is in nothing's way."""
    if any(not re.fullmatch(r"\w[\w.-]*", it) for it in _entries(found)):
        _replace_earlier(found, _pins(found, [entry]), where)


def _entries(found: Findings) -> list[str]:
    return [*found.keys.get("requirements", ()), *found.keys.get("packages", ())]


def _pins(found: Findings, entries: Iterable[str]) -> list[Requirement]:
    """List what the files and folders among some entries require, as far as no code must run to tell."""
    needs = Needs([])
    for entry in entries:
        path, bracket, extras = entry.partition(" --")[0].partition("[")
        is_folder = path.startswith("..") and (found.folder / path[1:]).is_dir()
        if path.startswith("..") and not (is_folder and entry.endswith(_NO_DEPS)):
            name = f"{path[1:]}/pyproject.toml" if is_folder else path[1:]
            read_requirements(name + bracket + extras, _origin(found), needs)
    return [Requirement(it.requirement) for it in needs.packages if not (it.address or it.wheel)]


def _applies(found: Findings, requirement: Requirement) -> bool:
    """Judge a marker by the authors' Python."""
    host = Host(AMD64.name, found.hints.get("python", USUAL_PYTHON))
    return not requirement.marker or requirement.marker.evaluate(host.markers())


def _conflict(found: Findings, old: Requirement, new: Requirement) -> bool:
    if canonicalize_name(old.name) != canonicalize_name(new.name) or not _applies(found, old):
        return False
    return bool(new.url or (old.url and _is_exact(new))) or (old.specifier & new.specifier).is_unsatisfiable()


def _is_exact(requirement: Requirement) -> bool:
    return any(it.operator in ("==", "===") for it in requirement.specifier)


def _replace_earlier(
    found: Findings, later: list[Requirement], where: str, *, upgrades: bool = False
) -> None:
    in_files = _pins(found, _entries(found)) if any(it.specifier or it.url for it in later) else []
    for new in (it for it in later if _applies(found, it)):
        name = canonicalize_name(new.name)
        is_replaced = upgrades or _is_exact(new) or bool(new.url)
        for key in ("packages", "overrides"):
            earlier = {
                it: old for it in found.keys.get(key, ()) if _name_of(it) == name and (old := _named(it))
            }
            gone = [
                it
                for it, old in earlier.items()
                if _conflict(found, old, new) or (is_replaced and not old.marker)
            ]
            _remove(found, gone, key)
            if extras := {extra for it in gone for extra in earlier[it].extras} - new.extras:
                found.add(key, f"{name}[{','.join(sorted(extras))}]")
        if is_replaced:
            found.preferred.pop(name, None)
        if any(_conflict(found, old, new) and old.specifier for old in in_files):
            if new.url:
                found.left.append(
                    f"{where}: {name} from an address must also fit what the project's file pins"
                )
            else:
                found.add("overrides", f"{name}{new.specifier}")


def _remove(found: Findings, entries: list[str], key: str = "packages") -> bool:
    if entries:
        found.keys[key] = [it for it in found.keys[key] if it not in entries]
    return bool(entries)


def _add_indexes(found: Findings, install: Install, named: list[Requirement], where: str) -> None:
    places = [("--index-url", install.index_url)] if install.index_url else []
    places += [("--extra-index-url", it) for it in (*install.first_indexes, *install.extra_indexes)]
    places += [("--find-links", it) for it in install.find_links]
    if re.fullmatch(r"cu\d+", install.torch_backend):
        found.hints["cuda"] = values.cuda_version(install.torch_backend)
    for option, url in places:
        if masked(url) != url or re.search(r"[?$]", url):
            host = masked(url).partition("?")[0]
            found.left.append(f"{where}: the index {host}, which may have a login; name it under `indexes`")
        elif "pytorch" in url and (torch := _TORCH_INDEX.fullmatch(url)):
            local = re.search(r"\+(cu\d+)", " ".join(install.requirements))
            if (build := torch[2] or (local[1] if local else "")).startswith("cu"):
                found.hints["cuda"] = values.cuda_version(build)
                found.add("requirements", f"--extra-index-url https://download.pytorch.org/whl/{build}")
            elif build:
                found.left.append(f"{where}: PyTorch's index for CPUs, since this image is for GPUs")
        elif _MIRROR.search(url) and option != "--find-links":
            found.left.append(f"{where}: the mirror {url}, which belongs in your own pip or uv configuration")
        elif "jax-releases" in url and not any("+cuda" in it or "_pip" in it for it in install.requirements):
            found.left.append(f"{where}: {url}, since JAX's CUDA builds are now on the default index")
        elif "://" not in url:
            found.add("requirements", f"--find-links {from_images(url)}")
        elif option == "--index-url" and named and not install.files:
            for requirement in named:
                found.set("indexes", canonicalize_name(requirement.name), url)
        else:
            found.add("requirements", f"{option.replace('--index', '--extra-index')} {url}")

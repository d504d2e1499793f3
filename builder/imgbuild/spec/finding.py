"""From an image's name, or a path, to its spec file."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.host.files import is_installed, shipped
from imgbuild.host.progress import printable
from imgbuild.spec.model import Spec
from imgbuild.spec.reading import read_keys
from imgbuild.spec.text import Invalid, nearest, shown

SUFFIXES = (".yaml", ".yml")

# Both a repository's last part and a tag, with room left for the suffixes that publishing adds.
_NAME = re.compile(r"(?=.{1,90}\Z)[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")


def project_folder() -> Path:
    return (Path.cwd() / "images").resolve()


def project_of(folder: Path) -> Path:
    """Return the project that a spec in this folder belongs to."""
    return folder.parent if folder.name == "images" else folder


def _search_folders() -> list[Path]:
    return [project_folder(), shipped("images")]


def name_key(name: str) -> str:
    """Return what two spellings of one name have in common."""
    return name.strip().lower().replace("_", "-")


def image_name(stem: str) -> str:
    name = stem.lower()
    if not _NAME.fullmatch(name):
        suggestion = re.sub(r"[^a-z0-9]+", "-", name)[:90].strip("-") or "my-image"
        raise Invalid(
            f"{shown(stem)} cannot be an image's name",
            f"Use up to 90 letters and digits, joined by '-', '_' or '.', such as {suggestion}.",
        )
    return name


def spec_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()
    )


def visible_files() -> dict[str, Path]:
    """Map each name to its file, sorted by name. A spec in ./images hides a shipped one of the same name."""
    found: dict[str, Path] = {}
    for folder in _search_folders():
        for path in spec_files(folder):
            found.setdefault(name_key(path.stem), path)
    return {path.stem.lower(): path for _, path in sorted(found.items())}


def spec_names() -> list[str]:
    return list(visible_files())


def is_read_only(spec: Spec) -> bool:
    """Tell whether the spec is in an installed imgbuild's catalog, where no lock may be written."""
    return is_installed() and spec.path.is_relative_to(shipped("images"))


def find_spec(reference: str, child: Path | None = None) -> Path:
    """Return the file that a command's argument names, or that the `extends` of `child` does."""
    if reference.lower().endswith(SUFFIXES):
        return _at_path(reference, child.parent if child else Path.cwd())

    # A parent beside its child comes first, so that a spec means the same from any folder.
    folders = [child.parent, *_search_folders()] if child else _search_folders()
    for folder in folders:
        matches = [path for path in spec_files(folder) if name_key(path.stem) == name_key(reference)]
        if len(matches) > 1:
            raise Invalid(
                f"{' and '.join(path.name for path in matches)} in {folder} name the same image",
                "Rename or delete one of them.",
            )
        # A fork may take the name of the shipped spec that it extends.
        if matches and matches[0] != child:
            return matches[0]
    if child and name_key(child.stem) == name_key(reference):
        return child
    raise Invalid(f"no image is named {shown(reference)}", _name_remedy(reference, folders, child))


def _at_path(reference: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(reference)
    if os.path.isfile(path):
        # The file itself may be a link: the name and the lock belong to the link.
        return path.parent.resolve() / path.name
    siblings = spec_files(path.parent) if os.path.isdir(path.parent) else []
    close = nearest(path.name, (sibling.name for sibling in siblings))
    remedy = f"Did you mean {Path(reference).with_name(close)}?" if close else f"Paths start from {folder}."
    raise Invalid(f"there is no file {shown(reference)}", remedy)


def _name_remedy(reference: str, folders: Sequence[Path], child: Path | None) -> str:
    for suffix in SUFFIXES:
        if os.path.isfile((child.parent if child else Path.cwd()) / f"{reference}{suffix}"):
            return f"Did you mean the file {reference}{suffix}?"
    if child and re.search("[:@]", reference):
        return (
            "`extends` takes a spec, or REGISTRY/REPO:TAG of an image that imgbuild published. "
            "Any other image goes in `base`."
        )
    names = (path.stem.lower() for folder in folders for path in spec_files(folder) if path != child)
    close = nearest(name_key(reference), names)
    guess = f"Did you mean {close}? " if close else ""
    return f"{guess}`imgbuild list` shows the names; a path ends in .yaml or .yml."


@dataclass(frozen=True)
class Summary:
    name: str
    description: str
    path: Path


def spec_summaries() -> list[Summary]:
    """Read each file's own text only, so that `list` is quick and no broken spec stops it."""
    return [Summary(name, _description(path), path) for name, path in visible_files().items()]


def _description(path: Path) -> str:
    for key, node in read_keys(path, []).items():
        if key.lower() == "description" and isinstance(node.value, str) and not node.null:
            return printable(" ".join(node.value.split()))
    return ""

"""Requirements files, as pip reads them."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement

from imgbuild.spec import limits
from imgbuild.spec.model import MoreIndex, Origin, Package
from imgbuild.spec.packages import COMMENT, existing_file, parse_package
from imgbuild.spec.projects.needs import Needs, sha256_hashes
from imgbuild.spec.projects.pip_options import ALL, Install, choose, parse_install
from imgbuild.spec.text import Invalid, InvalidAt, shown

# imgbuild prefers wheels, installs by hash, and resolves in its own way.
_HOLD_ANYWAY = ("--prefer-binary", "--require-hashes", "--use-feature")


def read_pip_file(path: Path, needs: Needs, *, as_constraints: bool = False) -> None:
    """Read a file and those that it includes, each once."""
    if (path, as_constraints) in needs.included:
        return
    needs.included.add((path, as_constraints))
    lines = list(logical_lines(needs.read(path)))
    with needs.noting(Origin(path, 1), "requirements"):
        if len(lines) > limits.VALUES:
            raise InvalidAt(1, f"the file is over the limit of {limits.VALUES:,} packages", "Shorten it.")
        for number, text in lines:
            origin = Origin(path, number)
            with needs.noting(origin):
                _read_line(with_variables(text), origin, needs, as_constraints)


def parse_line(text: str) -> Install:
    """Parse one line. As for pip, the options start at the first word that begins with a dash."""
    if editable := re.match(r"(-e|--editable)[\s=]*", text):
        text = re.sub(r"""^(["'])(.*?)\1""", r"\2", text[editable.end() :])
    requirement, *rest = re.split(r"(?:^|\s+)(?=-)", text, maxsplit=1)
    try:
        words = shlex.split("".join(rest).replace("\\", "/"))
    except ValueError:
        raise Invalid("a quote is not closed", "Close it.") from None
    install = parse_install(words)
    if not requirement:
        if install.requirements and (files := install.files or install.constraint_files):
            files[-1] = " ".join([files[-1], *install.requirements])  # A path with spaces and no quotes.
            install.requirements = []
        return install

    own = Install([requirement], hashes=install.hashes, no_deps=install.no_deps, left_out=install.left_out)
    if replace(install, requirements=[requirement]) != own:
        own.left_out.append(
            "the options after the requirement, since pip too reads them only on a line of their own"
        )
    return own


def _read_line(text: str, origin: Origin, needs: Needs, as_constraints: bool) -> None:
    install = parse_line(text)
    if text.startswith("-") and not re.match(r"-e|--editable", text):
        use_options(install, origin, needs)
        return
    for what in install.left_out:
        needs.leave_out(origin, what)
    if re.match(r"pkg[-_]resources *==0\.0\.0", text):
        needs.leave_out(origin, "pkg-resources 0.0.0, since it exists only where pip freeze ran")
    elif not as_constraints:
        needs.packages.append(requirement_of(install, origin))
    elif (package := requirement_of(install, origin)).wheel or package.address:
        needs.leave_out(origin, "a constraint that names a place, since only versions can be limited")
    else:
        requirement = Requirement(package.requirement)
        requirement.extras = set()
        needs.constraints.append(replace(package, requirement=str(requirement)))


def use_options(install: Install, origin: Origin, needs: Needs) -> None:
    folder = origin.file.parent
    for names, as_constraints in ((install.files, False), (install.constraint_files, True)):
        for name in names:
            if "://" in name:
                raise Invalid(f"{shown(name)} is on a server, and may change", "Save it in the project.")
            read_pip_file(existing_file(name, folder).resolve(), needs, as_constraints=as_constraints)
    use_indexes(install, folder, needs)
    use_formats(install, needs)
    needs.pre |= install.pre
    for name, time in install.exclude_newer.items():
        needs.cut_off(name, time, origin)

    for what in install.left_out:
        needs.leave_out(origin, what)
    if install.requirements:
        needs.leave_out(
            origin, "the words after the options, since pip too reads a requirement only before them"
        )
    unused = [option for option in install.no_effect if option not in _HOLD_ANYWAY]
    given = {"--no-deps": install.no_deps, "--hash": install.hashes, "--group": install.groups}
    for option in (*unused, *(option for option, value in given.items() if value)):
        needs.leave_out(origin, f"the option {option}, since it means nothing on a line of its own")


def use_indexes(install: Install, folder: Path, needs: Needs) -> None:
    for place in (*install.first_indexes, *filter(None, [install.index_url])):
        needs.add_index(place, "first", folder)
    for place in install.extra_indexes:
        needs.add_index(place, "extra", folder)
    for place in install.find_links:
        needs.add_index(place, "links", folder)
    if install.no_index:
        needs.more_indexes.append(MoreIndex("", "none"))
    needs.is_closed |= bool(install.index_url or install.no_index)


def use_formats(install: Install, needs: Needs) -> None:
    if ALL in install.no_binary:
        remedy = "NVIDIA's libraries exist only as wheels. Name the packages that are to be built."
        raise Invalid("every package cannot be built from source", remedy)
    choose(",".join(sorted(install.only_binary)), needs.only_binary, needs.from_source)
    choose(",".join(install.no_binary), needs.from_source, needs.only_binary)


def requirement_of(install: Install, origin: Origin) -> Package:
    """Make a package of a requirement's line."""
    text = "".join(install.requirements)
    hashes = sha256_hashes(install.hashes)
    if install.hashes and not hashes:
        raise Invalid("only sha256 hashes can be enforced", "Give hashes as --hash=sha256:….")
    _refuse_other_machines_path(text)
    try:
        package = parse_package(text, origin)
    except Invalid as fault:
        # pip starts a path from where it is run, which for requirements/dev.txt is the folder above.
        if not origin.file.parent.name.startswith("req"):
            raise
        try:
            package = parse_package(text, origin, origin.file.parent.parent)
        except Invalid:
            raise fault from None
    return replace(package, hashes=hashes, no_deps=install.no_deps)


def _refuse_other_machines_path(text: str) -> None:
    match = re.match(r"(?:([\w.-]+)\S*\s*@\s*)?(?:file://(?:localhost)?(?=/)|(?=/))([^#;]+)", text)
    if not match or os.path.exists(path := unquote(match[2].strip()).partition("[")[0]):
        return
    wheel = re.search(r"([\w.]+)-([^-/]+)-[^/]+\.whl$", path)
    name = match[1] or (wheel[1] if wheel else "NAME")
    raise Invalid(
        f"{shown(path)} is a path on the machine where this file was written, and means nothing here",
        f"Write {name}=={wheel[2] if wheel else 'VERSION'} instead. "
        "`pip list --format=freeze` writes every package that way.",
    )


def with_variables(text: str) -> str:
    return re.sub(r"\$\{([A-Z0-9_]+)\}", _variable, text)


def _variable(match: re.Match[str]) -> str:
    if value := os.environ.get(match[1]):
        return value
    raise Invalid(f"the variable {match[1]} is not set", "Set it, or put the login in ~/.netrc instead.")


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, raw in enumerate(f"{text}\n".split("\n"), 1):
        line = COMMENT.sub("", raw).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := "".join(parts).strip():
                yield number - len(parts) + 1, whole
            parts = []

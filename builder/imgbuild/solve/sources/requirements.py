"""The Python packages that a source's build needs, and the day as of which they are chosen."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date, timedelta

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.solve.index.target import Target
from imgbuild.solve.sources.candidates import Candidate
from imgbuild.sources.recipes import IMPORTED

# Half a year after each Python's release. By then its build tools had wheels for it, and worked.
_TOOLS_READY = {
    "3.10": date(2022, 4, 4),
    "3.11": date(2023, 4, 24),
    "3.12": date(2024, 4, 2),
    "3.13": date(2025, 4, 7),
}
_FIXES_FOLLOW = timedelta(days=30)


def build_requirements(
    candidate: Candidate, own: Iterable[str], target: Target, stack: Mapping[str, str]
) -> list[Requirement]:
    """List them. Those of the spec, `own`, replace any others for the same package."""
    outline = candidate.outline
    lines = [*outline.build_requires, *candidate.asked, *candidate.recipe.requires]
    lines += [
        IMPORTED[module]
        for module in (*outline.imports, *outline.may_import)
        if module in IMPORTED and module != "torch"
    ]
    lines += ["torch", "setuptools", "ninja", "packaging"] if candidate.needs_torch else []
    found = list(_applicable(lines, target))
    if "numpy" in stack:
        # What is compiled against NumPy 1 does not import under NumPy 2.
        found = [Requirement("numpy") if it.name == "oldest-supported-numpy" else it for it in found]
    names = {requirement.name for requirement in found}
    found += (it for it in map(Requirement, _limits(candidate, target, stack, names)) if it.name in names)
    wanted = list(_applicable(own, target))
    return [*(it for it in found if it.name not in {each.name for each in wanted}), *wanted]


def build_day(candidate: Candidate, target: Target, torch_day: date | None) -> date | None:
    """Return the day whose setuptools and Cython an archive was written for. Later ones drop old ways."""
    if candidate.day is None or candidate.outline.uses_2to3:
        return None
    return max(candidate.day + _FIXES_FOLLOW, _TOOLS_READY[target.python], torch_day or date.min)


def _limits(candidate: Candidate, target: Target, stack: Mapping[str, str], names: set[str]) -> Iterator[str]:
    if candidate.outline.uses_2to3 and Version(target.python) < Version("3.12"):
        yield from ("setuptools<58", "wheel<0.43")
    if "torch" in names and Version(stack.get("torch", "9")) < Version("2.2"):
        yield "setuptools<70"  # Its cpp_extension imports pkg_resources.packaging.
    is_old = candidate.day and candidate.day < date(2024, 6, 1)
    if "numpy" in names and Version(stack.get("numpy", "0")).major >= 2 and is_old:
        yield "cython>=3,<3.1"  # NumPy 2's declarations need Cython 3, and 3.1 drops Python 2's names.


def _applicable(lines: Iterable[str], target: Target) -> Iterator[Requirement]:
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate({**target.markers, "extra": ""}):
            requirement.name, requirement.marker, requirement.url = (
                canonicalize_name(requirement.name),
                None,
                None,
            )
            yield requirement

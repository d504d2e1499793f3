"""Remedies that cannot be proved by resolving: another index, or a repository."""

import re
from collections.abc import Iterator, Sequence

from packaging.version import Version

from imgbuild import fetch
from imgbuild.frameworks.tables import PROJECTS, RENAMED, is_framework
from imgbuild.nvidia.libraries import named_major
from imgbuild.solve.index import uv_messages
from imgbuild.solve.search.pairings import allowed_minors
from imgbuild.solve.search.problem import Problem
from imgbuild.sources.recipes import NVIDIA_INDEX, recipe_for


def hints(problem: Problem, names: Sequence[str], detail: str) -> Iterator[str]:
    for name in names:
        if name in RENAMED:
            yield f"The package to ask for is {RENAMED[name]}, not {name}."
        elif not fetch.index_for(name, problem.spec.indexes):
            yield from _other_index(problem, name)
    if any(name in RENAMED for name in names):
        return
    missing = uv_messages.package_without_wheels(detail)
    mentioned = {*names, *re.findall(r"[a-z0-9-]+", detail)}
    if lacking := sorted(mentioned & problem.index.lacking.keys()):
        yield (
            f"`indexes` sends {lacking[0]} to {problem.index.lacking[lacking[0]]}, which does not list it. "
            "If it belongs elsewhere, name the packages there one by one, and not by a pattern. "
            "If that index is private, put its login in ~/.netrc."
        )
    elif missing:
        yield from _no_wheel(problem, missing)
    elif uv_messages.unknown_package(detail):
        yield "Check the spelling. For a private package, name its index under `indexes`."


def _no_wheel(problem: Problem, name: str) -> Iterator[str]:
    if repository := recipe_for(name, problem.spec).repository:
        yield f"Its source is in a repository. Choose a tag there, and use:\n  {name} @ git+{repository}@TAG"
    elif named_major(name) and not fetch.index_for(name, problem.spec.indexes):
        yield "If it is NVIDIA's, as RAPIDS is, its wheels are on NVIDIA's index (not checked here):"
        yield f"  indexes: {{{name}: {NVIDIA_INDEX}}}"
    elif not is_framework(name):
        yield (
            "There is no source archive to build it from either. Name its repository, "
            f"as `{name} @ git+URL@REF`, or an index that has it under `indexes`."
        )


def _other_index(problem: Problem, name: str) -> Iterator[str]:
    project = PROJECTS.get(name)
    if project is None or not project.index:
        return
    if tag := re.search(r"==([^,]+)\+cu(\d\d)(\d)", str(problem.requirements[name])):
        address = project.index.format(cuda=tag[2] + tag[3], major=tag[2])
        yield f"A +cu{tag[2]}{tag[3]} build is only on the project's own index. Add:"
        yield f"  indexes: {{{name}: {address}}}"
        return
    minors = allowed_minors(problem)
    if not problem.spec.cuda or len(minors) != 1:
        return
    digits, minor = f"{minors[0].major}{minors[0].minor}", minors[0]
    for version in reversed(problem.wanted_versions(name)):
        rules = project.matching(version)
        if any(rule.has_build(minor) for rule in rules) and _same_cudnn_major(problem, version, name):
            yield f"The project's own index has had a CUDA {minor} build (not checked here). To try it:"
            yield f"  packages: [{name}=={version}]"
            yield f"  indexes: {{{name}: {project.index.format(cuda=digits, major=minor.major)}}}"
            return


def _same_cudnn_major(problem: Problem, version: Version, name: str) -> bool:
    typed = problem.spec.cudnn
    own = (rule.cudnn.lstrip("<>=") for rule in PROJECTS[name].matching(version) if rule.cudnn)
    return typed is None or all(each.partition(".")[0] == typed.partition(".")[0] for each in own)

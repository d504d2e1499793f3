"""Remedies that cannot be proved by resolving: another index, or a wheel of the user's own."""

import re
from collections.abc import Iterator, Sequence

from packaging.version import Version

from imgbuild import fetch
from imgbuild.solve.frameworks import PROJECTS, RENAMED
from imgbuild.solve.lines import open_minors
from imgbuild.solve.problem import Problem


def hints(problem: Problem, names: Sequence[str], detail: str) -> Iterator[str]:
    for name in names:
        if name in RENAMED:
            yield f"The package to ask for is {RENAMED[name]}, not {name}."
        elif not fetch.index_for(name, problem.spec.indexes):
            yield from _other_index(problem, name)
    if any(name in RENAMED for name in names):
        return
    if missing := re.search(r"([a-z0-9-]+)\S* ha(?:s|ve) no (?:usable )?wheels", detail):
        yield (
            f"imgbuild installs only wheels. Build one with `pip wheel --no-deps {missing[1]}` and list its "
            "path in `packages`, or name an index that has one under `indexes`."
        )
    elif "was not found in the package registry" in detail:
        yield "Check the spelling. For a private package, name its index under `indexes`."


def _other_index(problem: Problem, name: str) -> Iterator[str]:
    project = PROJECTS.get(name)
    if project is None or not project.index:
        return
    if tag := re.search(r"==([^,]+)\+cu(\d\d)(\d)", str(problem.requirements[name])):
        address = project.index.format(cuda=tag[2] + tag[3], major=tag[2])
        yield f"A +cu{tag[2]}{tag[3]} build is only on the project's own index. Add:"
        yield f"  indexes: {{{name}: {address}}}"
        return
    minors = open_minors(problem)
    if not problem.spec.cuda or len(minors) != 1:
        return
    digits, line = f"{minors[0].major}{minors[0].minor}", minors[0]
    for version in reversed(problem.wanted_versions(name)):
        rules = project.matching(version)
        if any(rule.has_build(line) for rule in rules) and _same_cudnn_major(problem, version, name):
            yield f"The project's own index has had a CUDA {line} build (not checked here). To try it:"
            yield f"  packages: [{name}=={version}]"
            yield f"  indexes: {{{name}: {project.index.format(cuda=digits, major=line.major)}}}"
            return


def _same_cudnn_major(problem: Problem, version: Version, name: str) -> bool:
    typed = problem.spec.cudnn
    own = (rule.cudnn.lstrip("<>=") for rule in PROJECTS[name].matching(version) if rule.cudnn)
    return typed is None or all(each.partition(".")[0] == typed.partition(".")[0] for each in own)

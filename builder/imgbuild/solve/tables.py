"""The solver's tables as Markdown, for docs/tables.md."""

from collections.abc import Iterable, Sequence

from imgbuild.check.gpus import ARCHITECTURES, CUDNN_CODE
from imgbuild.check.nvidia import MINORS, driver_floor
from imgbuild.fetch.rules import PROJECTS, Rule
from imgbuild.host.platforms import DISTRIBUTIONS
from imgbuild.solve.causes import needs, versions_in_words


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _code(architectures: Sequence[str]) -> str:
    return " ".join(each.removeprefix("sm_").replace("compute_", "and PTX ") for each in architectures)


def _in_words(rule: Rule) -> str:
    parts = [
        needs([rule]),
        *(f"needs `{each}`" for each in rule.requires),
        *(f"brings `{each}`" for each in rule.adds),
        *(f"prefers `{each}`" for each in rule.prefers),
        f"has code for {_code(rule.code)}" if rule.code else "",
        "does not load on glibc 2.41 or newer" if rule.executable_stack else "",
        "is CPU-only on arm64" if rule.cpu_on_arm else "",
        f"is best with cuDNN {versions_in_words(rule.best_with_cudnn)}" if rule.best_with_cudnn else "",
        f"has builds elsewhere for CUDA {', '.join(rule.other_builds.split())}" if rule.other_builds else "",
    ]
    return "; ".join(filter(None, parts)).replace("*", "x")


def _rules() -> str:
    rows = (
        (name, f"`{rule.versions}`" if rule.versions else "all", _in_words(rule), rule.source)
        for name, project in PROJECTS.items()
        for rule in project.rules
    )
    return _table(("Package", "Releases", "Rule", "Source"), rows)


def _projects() -> str:
    rows = (
        (
            name,
            each.oldest if each.oldest != "0" else "",
            each.newest or "",
            ", ".join((*each.libraries, *each.adds)),
        )
        for name, each in PROJECTS.items()
        if each.framework
    )
    return _table(("Package", "Oldest", "Checked up to", "Always brings"), rows)


def _drivers() -> str:
    rows = (
        (minor, driver_floor(minor), row.driver or "not known", row.gcc or "no nvcc")
        for minor, row in MINORS.items()
    )
    return _table(("CUDA", "Oldest driver", "Driver for its PTX", "Newest g++"), rows)


def _gpus() -> str:
    rows = ((row.name, row.cards, row.first_cuda or "", row.last_cuda or "") for row in ARCHITECTURES)
    return _table(("Architecture", "Cards", "First CUDA", "Last CUDA"), rows)


def _cudnn() -> str:
    return _table(
        ("cuDNN", "Has code for"), ((f"From {first}", _code(code)) for first, code in CUDNN_CODE.items())
    )


def _compilers() -> str:
    rows = ((it.suite, ", ".join(map(str, it.compilers))) for it in DISTRIBUTIONS.values())
    return _table(("Release", "g++, in order of preference"), rows)


REFERENCE_TABLES = {
    "framework-rules": _rules,
    "frameworks": _projects,
    "drivers": _drivers,
    "gpus": _gpus,
    "cudnn-gpus": _cudnn,
    "compilers": _compilers,
}

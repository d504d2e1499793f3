"""Loading one spec, or a folder of them."""

from collections.abc import Iterable
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.paths import shipped
from imgbuild.spec.finding import find_spec, image_name, project_folder, spec_files, spec_names
from imgbuild.spec.model import Spec
from imgbuild.spec.problems import Invalid, SpecError, report


def load_spec(name_or_path: str | Path) -> Spec:
    """Load a spec with its parents merged in, or raise BadInput with every fault found."""
    return _load([str(name_or_path)])[0]


def spec_or_name(name: str) -> Spec:
    """Load the spec of that name, or make an empty one: a child image is published without a spec."""
    try:
        find_spec(name)
    except Invalid:
        try:
            return Spec(image_name(name), Path(name).absolute())
        except Invalid as fault:
            raise BadInput(fault.message, fault.remedy) from None
    return load_spec(name)


def all_specs() -> list[Spec]:
    """Load the specs in ./images and the shipped catalog, parents before children."""
    return _load(spec_names())


def project_specs() -> list[Spec]:
    """Load the specs in ./images, or the shipped catalog if there are none; parents before children."""
    files = spec_files(project_folder()) or spec_files(shipped("images"))
    return _load(path.stem for path in files)


def one_for_each_name(specs: Iterable[Spec]) -> list[Spec]:
    """Drop repeats, and refuse two files whose images would have one tag."""
    named: dict[str, Spec] = {}
    for spec in specs:
        if (first := named.setdefault(spec.name, spec)).path != spec.path:
            raise BadInput(
                f"{first.path} and {spec.path} both give an image called {spec.name}",
                "Rename one of the two files.",
            )
    return list(named.values())


def _load(references: Iterable[str]) -> list[Spec]:
    # Imported here because the model is slow to build, and `list` and completion do without it.
    from imgbuild.spec.merging import read_spec

    try:
        paths = [find_spec(reference) for reference in references]
    except Invalid as fault:
        raise BadInput(fault.message, fault.remedy) from None
    problems: list[SpecError] = []
    specs = [read_spec(path, problems) for path in paths]
    if problems:
        raise report(problems)
    return sorted(specs, key=_lineage)


def _lineage(spec: Spec) -> tuple[str, ...]:
    return (*_lineage(spec.parent), spec.name) if spec.parent else (spec.name,)

"""Arguments and options that several commands share."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.errors import BadInput

if TYPE_CHECKING:
    from imgbuild.probe import ProbeOptions
    from imgbuild.spec.model import Spec


class EngineName(StrEnum):
    docker = "docker"
    podman = "podman"


def complete_names(incomplete: str) -> list[str]:
    from imgbuild.spec import spec_names

    return [name for name in spec_names() if name.startswith(incomplete)]


SpecArgument = Annotated[
    str,
    typer.Argument(metavar="SPEC", help="An image's name, or a .yaml file.", autocompletion=complete_names),
]
SpecsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="SPEC...", help="Image names or .yaml files.", autocompletion=complete_names),
]
AllOption = Annotated[
    bool, typer.Option("--all", help="Every spec in ./images, or the shipped catalog if there is none.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
EngineOption = Annotated[
    EngineName | None,
    typer.Option("--engine", envvar="IMGBUILD_ENGINE", help="Found automatically if unset."),
]
GpusOption = Annotated[
    str | None,
    typer.Option(
        "--gpus", metavar="none|all|LIST", help="The default is IMGBUILD_GPUS, then CUDA_VISIBLE_DEVICES."
    ),
]
TimeoutOption = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", help="The limit for each check, instead of 300."),
]


def probe_options(gpus: str | None, timeout: float | None) -> "ProbeOptions":
    from imgbuild.engine.gpus import chosen_gpus
    from imgbuild.probe import ProbeOptions

    return ProbeOptions(chosen_gpus(gpus), timeout)


def chosen_specs(names: Sequence[str] | None, everything: bool) -> "list[Spec]":
    from imgbuild.spec import load_spec, project_specs

    if everything == bool(names):
        raise BadInput("name one or more specs, or pass --all", "`imgbuild list` shows the names.")
    return project_specs() if everything else [load_spec(name) for name in names or ()]

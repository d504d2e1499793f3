"""The commands probe, audit and doctor."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli.options import EngineOption, JsonOption, complete_names
from imgbuild.cli.output import print_json

if TYPE_CHECKING:
    from imgbuild.probe.model import Findings

commands = typer.Typer()

RequireGpuOption = Annotated[bool, typer.Option("--require-gpu", help="Fail if no GPU is visible.")]
JunitOption = Annotated[
    Path | None,
    typer.Option("--junit", metavar="FILE", dir_okay=False, help="Also write the result as JUnit XML."),
]


@commands.command()
def probe(
    target: Annotated[
        str,
        typer.Argument(
            metavar="SPEC|REF",
            help="A built image's spec, or a registry reference.",
            autocompletion=complete_names,
        ),
    ],
    require_gpu: RequireGpuOption = False,
    platform: Annotated[
        str | None, typer.Option(help="One of the image's platforms. For a REF the default is this host's.")
    ] = None,
    remove: Annotated[
        bool, typer.Option("--rm", help="Remove a REF from the engine again afterwards.")
    ] = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
) -> None:
    """Check an image that imgbuild built, and store a receipt."""
    from imgbuild.engine import find_engine
    from imgbuild.probe import probe_image

    if target.startswith("localhost/"):
        # This is how engines name an image that is in no registry.
        receipt = probe_image(find_engine(engine), target, require_gpu=require_gpu)
    elif "/" in target and not target.endswith((".yaml", ".yml")):
        from imgbuild.publish import probe_reference

        receipt = probe_reference(target, find_engine(engine), require_gpu, platform=platform, remove=remove)
    else:
        from imgbuild.build.built import probe_built
        from imgbuild.spec import load_spec

        receipt = probe_built(load_spec(target), find_engine(engine), platform, require_gpu=require_gpu)
    _finish(receipt, target, as_json, junit)


@commands.command()
def audit(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="Any image that the engine has.")],
    require_gpu: RequireGpuOption = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
) -> None:
    """Check anyone's image, and print the Dockerfile lines that fix it."""
    from imgbuild.engine import find_engine
    from imgbuild.probe import audit_image

    report = audit_image(find_engine(engine), image, require_gpu=require_gpu)
    fixes = ["", "Add these lines to its Dockerfile:", "", *report.dockerfile] if report.dockerfile else []
    _finish(report, image, as_json, junit, "\n".join(fixes))


@commands.command()
def doctor(
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="An interpreter or its environment's folder; else the active one."),
    ] = None,
    require_gpu: RequireGpuOption = False,
    as_json: JsonOption = False,
    junit: JunitOption = None,
) -> None:
    """Check a Python environment, and this host's driver and container toolkit."""
    from imgbuild.probe import check_environment

    _finish(check_environment(python, require_gpu=require_gpu), "doctor", as_json, junit)


def print_receipt(receipt: "Findings") -> None:
    """Print the table of checks, and whether the GPU checks ran."""
    from imgbuild.probe import format_table

    print(format_table(receipt.to_json()))


def _finish(result: "Findings", name: str, as_json: bool, junit: Path | None, footer: str = "") -> None:
    from imgbuild.files import write_atomic
    from imgbuild.probe import format_junit

    if as_json:
        print_json(result.to_json())
    else:
        print_receipt(result)
        if footer:
            print(footer)
    if junit:
        write_atomic(junit, format_junit(result.to_json(), name))
    if result.status != "passed":
        raise typer.Exit(1)

"""The commands probe, audit and doctor."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import places
from imgbuild.cli.options import (
    EngineOption,
    GpusOption,
    ImagePlatformOption,
    JsonOption,
    TargetArgument,
    TimeoutOption,
    probe_options,
)
from imgbuild.cli.output import print_json
from imgbuild.errors import BadInput

if TYPE_CHECKING:
    from imgbuild.probe.model import Findings

commands = typer.Typer()

RequireGpuOption = Annotated[bool, typer.Option("--require-gpu", help="Fail unless the GPU checks ran.")]
JunitOption = Annotated[
    Path | None,
    typer.Option("--junit", metavar="FILE", dir_okay=False, help="Also write the result as JUnit XML."),
]


@commands.command()
def probe(
    target: TargetArgument,
    require_gpu: RequireGpuOption = False,
    platform: ImagePlatformOption = None,
    remove: Annotated[
        bool, typer.Option("--rm", help="Remove a REF from the engine again afterwards.")
    ] = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    gpus: GpusOption = None,
    timeout: TimeoutOption = None,
    on: places.On = None,
    architectures: Annotated[
        list[str] | None,
        typer.Option("--architecture", metavar="GPU", help="With --on: this one, and not `tested_on`."),
    ] = None,
    context: places.Context = None,
    namespace: places.Namespace = None,
    patch: places.Patch = None,
    srun: places.Srun = None,
    wait: places.Wait = None,
) -> None:
    """Check an image that imgbuild built, and store a receipt."""
    from imgbuild.engine.discovery import find_engine
    from imgbuild.probe.images import probe_image
    from imgbuild.probe.places import find_place
    from imgbuild.probe.remote import PlaceOptions

    # This machine's variables name its own GPUs.
    options = probe_options("all" if on and gpus is None else gpus, timeout)
    where = PlaceOptions(
        options, require_gpu, wait, context, namespace, patch, tuple(srun or ()), engine, remove
    )
    is_file = target.endswith((".yaml", ".yml"))
    if place := find_place(on, where):
        from imgbuild.publish.names import find_reference
        from imgbuild.publish.proving import probe_on

        if is_file or target.startswith("localhost/"):
            raise BadInput(
                f"{place.kind} can only run what is in a registry", "Pass what `publish --stage` prints."
            )
        receipts = probe_on(
            place,
            find_reference(target),
            options,
            require_gpu=require_gpu,
            platform=platform,
            architectures=architectures or (),
        )
        return _finish(receipts, target, as_json, junit)
    if architectures:
        raise BadInput("--architecture is for --on", "Here, choose the GPUs with --gpus.")
    if target.startswith("localhost/"):
        # This is how engines name an image that is in no registry.
        receipt = probe_image(find_engine(engine), target, require_gpu=require_gpu, options=options)
    elif "/" in target and not is_file:
        from imgbuild.publish.proving import probe_reference

        receipt = probe_reference(
            target, find_engine(engine), require_gpu, platform=platform, remove=remove, options=options
        )
    else:
        from imgbuild.build.built import probe_built
        from imgbuild.context import Context
        from imgbuild.spec.loading import load_spec

        receipt = probe_built(
            load_spec(target), Context(engine), platform, require_gpu=require_gpu, options=options
        )
    return _finish([receipt], target, as_json, junit)


@commands.command()
def audit(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="Any image that the engine has.")],
    require_gpu: RequireGpuOption = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    gpus: GpusOption = None,
    timeout: TimeoutOption = None,
) -> None:
    """Check anyone's image, and print the Dockerfile lines that fix it."""
    from imgbuild.engine.discovery import find_engine
    from imgbuild.probe.images import audit_image

    options = probe_options(gpus, timeout)
    report = audit_image(find_engine(engine), image, require_gpu=require_gpu, options=options)
    fixes = ["", "Add these lines to its Dockerfile:", "", *report.dockerfile] if report.dockerfile else []
    _finish([report], image, as_json, junit, "\n".join(fixes))


@commands.command()
def doctor(
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="An interpreter or its environment's folder; else the active one."),
    ] = None,
    require_gpu: RequireGpuOption = False,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    timeout: TimeoutOption = None,
) -> None:
    """Check a Python environment, and this host's driver and container toolkit."""
    from imgbuild.probe.images import check_environment
    from imgbuild.probe.model import ProbeOptions

    report = check_environment(python, require_gpu=require_gpu, options=ProbeOptions(timeout=timeout))
    _finish([report], "doctor", as_json, junit)


def print_receipt(receipt: "Findings") -> None:
    """Print the table of checks, and whether the GPU checks ran."""
    from imgbuild.check.results import table

    print(table(receipt.to_json()))
    if getattr(receipt, "emulated", False):
        print("These checks ran under emulation, and the receipt says so.")


def _finish(
    results: Sequence["Findings"], name: str, as_json: bool, junit: Path | None, footer: str = ""
) -> None:
    from imgbuild.check.results import format_junit
    from imgbuild.host.files import rewrite

    documents = [result.to_json() for result in results]
    if as_json:
        print_json(documents if documents[1:] else documents[0])
    else:
        for result in results:
            print_receipt(result)
        if footer:
            print(footer)
    if junit:
        rewrite(junit, format_junit({"checks": [it for each in documents for it in each["checks"]]}, name))
    if any(result.status != "passed" for result in results):
        raise typer.Exit(1)

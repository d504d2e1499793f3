"""The commands probe, audit and doctor."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Exit, Option

from imgbuild.build.built import probe_built
from imgbuild.check.results import format_junit
from imgbuild.cli.building import print_checks
from imgbuild.cli.options import (
    EngineChoice,
    Gpus,
    ImagePlatform,
    Remote,
    Reporting,
    SpecOrRef,
    check_option,
    parents,
    print_json,
    remote_option,
)
from imgbuild.context import Context
from imgbuild.engine.gpus import chosen_gpus
from imgbuild.errors import BadInput
from imgbuild.host.files import rewrite
from imgbuild.probe.host import check_environment
from imgbuild.probe.images import audit_image, probe_image
from imgbuild.probe.model import ProbeOptions, Results
from imgbuild.probe.remote import BackendOptions
from imgbuild.publish.probing import find_backend, probe_on, probe_reference
from imgbuild.publish.references import find_reference
from imgbuild.spec.finding import SUFFIXES
from imgbuild.spec.loading import load_spec


def probe(
    target: SpecOrRef,
    *,
    platform: ImagePlatform = None,
    remove: Annotated[bool, Option("--rm", help="Remove a REF from the engine again afterwards.")] = False,
    only: Annotated[
        list[str] | None,
        check_option("--only", metavar="ID", help="Run this check or tier, and store no receipt."),
    ] = None,
    engine: EngineChoice = None,
    gpus: Gpus = None,
    reporting: Reporting,
    remote: Remote,
    architectures: Annotated[
        list[str] | None,
        remote_option("--architecture", metavar="GPU", help="With --on: this one, and not `tested_on`."),
    ] = None,
) -> None:
    context, require_gpu = Context(engine), reporting.require_gpu
    # This machine's variables name its own GPUs.
    devices = chosen_gpus("all" if remote.on and gpus is None else gpus, context.settings)
    options = ProbeOptions(devices, reporting.timeout, only=tuple(only or ()))
    # localhost/ is how engines name an image that is in no registry.
    is_file, is_in_engine = target.lower().endswith(SUFFIXES), target.startswith("localhost/")
    if backend := find_backend(
        remote.on, backend_options(remote, context, options, require_gpu, engine, remove)
    ):
        if is_file or is_in_engine:
            raise BadInput(
                f"{backend.kind} can only run what is in a registry", "Pass what `publish --stage` prints."
            )
        receipts = probe_on(
            backend,
            find_reference(target),
            context,
            options,
            require_gpu=require_gpu,
            platform=platform,
            architectures=architectures or (),
        )
        return _finish(receipts, target, reporting)
    if architectures:
        raise BadInput("--architecture is for --on", "Here, choose the GPUs with --gpus.")
    if is_in_engine:
        receipt = probe_image(context.engine, target, require_gpu=require_gpu, options=options)
    elif "/" in target and not is_file:
        receipt = probe_reference(
            find_reference(target),
            context,
            options,
            require_gpu=require_gpu,
            platform=platform,
            remove=remove,
        )
    else:
        receipt = probe_built(
            load_spec(target, parents(context)), context, platform, require_gpu=require_gpu, options=options
        )
    return _finish([receipt], target, reporting)


def audit(
    image: Annotated[str, Argument(metavar="IMAGE", help="Any image that the engine has.")],
    *,
    engine: EngineChoice = None,
    gpus: Gpus = None,
    reporting: Reporting,
) -> None:
    context = Context(engine)
    options = ProbeOptions(chosen_gpus(gpus, context.settings), reporting.timeout)
    report = audit_image(context.engine, image, require_gpu=reporting.require_gpu, options=options)
    fixes = ["", "Add these lines to its Dockerfile:", "", *report.dockerfile] if report.dockerfile else []
    _finish([report], image, reporting, "\n".join(fixes))


def doctor(
    *,
    python: Annotated[
        str | None,
        Option(metavar="PATH", help="An interpreter or its environment's folder; else the active one."),
    ] = None,
    reporting: Reporting,
) -> None:
    options = ProbeOptions(timeout=reporting.timeout)
    report = check_environment(python, Context(), options, require_gpu=reporting.require_gpu)
    _finish([report], "doctor", reporting)


def backend_options(
    remote: Remote,
    context: Context,
    probing: ProbeOptions,
    require_gpu: bool = False,
    engine: str | None = None,
    remove: bool = False,
) -> BackendOptions:
    return BackendOptions(
        probing,
        require_gpu,
        remote.wait,
        remote.context,
        remote.namespace,
        remote.patch,
        tuple(remote.srun or ()),
        engine,
        remove,
        context.settings.insecure_hosts,
    )


def _finish(results: Sequence[Results], name: str, reporting: Reporting, footer: str = "") -> None:
    documents = [result.to_json() for result in results]
    if reporting.as_json:
        print_json(documents if documents[1:] else documents[0])
    else:
        for result in results:
            print_checks(result)
        if footer:
            print(footer)
    if reporting.junit:
        checks = [it for each in documents for it in each["checks"]]
        rewrite(reporting.junit, format_junit({"checks": checks}, name))
    if any(result.status != "passed" for result in results):
        raise Exit(1)

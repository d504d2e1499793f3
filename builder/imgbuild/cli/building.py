"""The commands fetch, build, run, export and prune."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from imgbuild.build.built import drop_image, export_image, run_image
from imgbuild.build.pipeline import Built, Options, build_image, build_images, fetch_inputs
from imgbuild.check.results import table
from imgbuild.cli.options import (
    AsJson,
    Building,
    EngineChoice,
    Gpus,
    Locked,
    Platform,
    RefreshOs,
    Signatures,
    SpecName,
    Specs,
    Timeout,
    build_option,
    check_option,
    output_option,
    parents,
    print_json,
    print_table,
)
from imgbuild.context import Context
from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.gpus import chosen_gpus
from imgbuild.engine.jobs import remove_abandoned_tags
from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput, ImgbuildError
from imgbuild.host.cache import cache_dir
from imgbuild.host.progress import format_size
from imgbuild.oci import pruning
from imgbuild.probe.model import Check, ProbeOptions, Results
from imgbuild.repair import Repaired, repair_image, spec_lines
from imgbuild.spec.loading import load_spec

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "": 86400, "w": 604800}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}

_container_option = partial(Option, rich_help_panel="The container")


def fetch(
    *,
    chosen: Specs,
    locked: Locked = False,
    refresh_os: RefreshOs = False,
    platform: Platform = None,
    engine: EngineChoice = None,
    as_json: AsJson = False,
) -> None:
    context = Context(engine)
    specs = chosen.load(parents(context))
    options = Options(locked=locked, refresh_os=refresh_os, platform=platform)
    fetched = [fetch_inputs(spec, context, options).spec.name for spec in specs]
    if as_json:
        print_json({"cache": str(cache_dir()), "names": fetched})
    else:
        print(f"{cache_dir()} has all that `imgbuild build --offline` needs for {', '.join(fetched)}.")


def build(
    *,
    chosen: Specs,
    platform: Platform = None,
    engine: EngineChoice = None,
    building: Building,
    offline: Annotated[bool, build_option("--offline", help="Use only the cache.")] = False,
    repair: Annotated[
        bool,
        build_option(
            "--repair", help="If an import fails, find the lines that fix it and add them to the spec."
        ),
    ] = False,
    no_probe: Annotated[bool, check_option("--no-probe", help="Skip the probes.")] = False,
    gpus: Gpus = None,
    timeout: Timeout = None,
    signatures: Signatures,
    verbose: Annotated[
        bool, output_option("--verbose", help="List every check, and not only those that need attention.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    context = Context(engine, offline=offline)
    specs = chosen.load(parents(context))
    options = build_options(building, signatures, ProbeOptions(chosen_gpus(gpus, context.settings), timeout))
    options = replace(options, offline=offline, probe=not no_probe, platform=platform)
    if len(specs) != 1 or chosen.everything:
        if repair:
            raise BadInput("--repair edits one spec at a time", "Name the spec whose import fails.")
        outcomes = build_images(specs, context, options)
        if as_json:
            print_json([_outcome_json(name, outcome) for name, outcome in outcomes.items()])
        else:
            _print_outcomes(outcomes, verbose)
        raise Exit(max((outcome.exit_code for outcome in outcomes.values()), default=0))

    repaired = repair_image(specs[0], context, options) if repair else None
    built = repaired.built if repaired else build_image(specs[0], context, options)
    if as_json:
        print_json((repaired or built).to_json())
    else:
        _print_built(built, context.found_engine, verbose)
        if repaired:
            _print_repair(repaired)
    raise Exit(built.exit_code)


def run(
    name: SpecName,
    command: Annotated[
        list[str] | None, Argument(metavar="-- CMD...", help="The default is the image's own.")
    ] = None,
    volumes: Annotated[
        list[str] | None,
        _container_option("--volume", "-v", metavar="HOST:PATH", help="Mount a folder or a file."),
    ] = None,
    env: Annotated[
        list[str] | None,
        _container_option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable, or pass yours on."),
    ] = None,
    env_files: Annotated[
        list[Path] | None, _container_option("--env-file", help="Set a file's variables.")
    ] = None,
    ports: Annotated[
        list[str] | None, _container_option("--publish", "-p", metavar="HOST:PORT", help="Publish a port.")
    ] = None,
    user: Annotated[
        str | None, _container_option("--user", "-u", help="NAME or UID, with :GROUP if you like.")
    ] = None,
    workdir: Annotated[
        str | None, _container_option("--workdir", "-w", help="The folder to start in.")
    ] = None,
    shm_size: Annotated[
        str | None, _container_option(help="The size of /dev/shm. The default is 16g.")
    ] = None,
    network: Annotated[
        str | None,
        _container_option(help="As Docker's: none, or host, which opens every port of the command."),
    ] = None,
    host_devices: Annotated[
        list[str] | None,
        _container_option("--device", metavar="PATH", help="Hand over a device of the host."),
    ] = None,
    ulimits: Annotated[
        list[str] | None, _container_option("--ulimit", metavar="NAME=LIMIT", help="Such as memlock=-1.")
    ] = None,
    ipc: Annotated[
        str | None, _container_option(help="As Docker's: host shares the host's /dev/shm.")
    ] = None,
    read_only: Annotated[
        bool, _container_option("--read-only", help="Let it write only in /tmp and in volumes.")
    ] = False,
    container: Annotated[str | None, _container_option("--name", help="The container's name.")] = None,
    detach: Annotated[
        bool, _container_option("--detach", "-d", help="Print its ID and leave it running.")
    ] = False,
    entrypoint: Annotated[
        str | None, _container_option(help="A program in place of the image's own.")
    ] = None,
    platform: Platform = None,
    engine: EngineChoice = None,
    gpus: Gpus = None,
) -> None:
    context = Context(engine)
    options = RunOptions(
        tuple(volumes or ()),
        tuple(env or ()),
        tuple(env_files or ()),
        tuple(ports or ()),
        user,
        workdir,
        shm_size,
        chosen_gpus(gpus, context.settings),
        network,
        tuple(host_devices or ()),
        tuple(ulimits or ()),
        ipc,
        read_only,
        container,
        detach,
        entrypoint,
    )
    raise Exit(run_image(load_spec(name, parents(context)), context, command or [], platform, options))


def export(
    name: SpecName,
    oci: Annotated[Path, Option(metavar="DIR", help="An empty folder, or an OCI layout to add to.")],
    platform: Platform = None,
    engine: EngineChoice = None,
    as_json: AsJson = False,
) -> None:
    image = export_image(load_spec(name, parents()), Context(engine), oci, platform)
    if as_json:
        print_json({"layout": str(oci), "image_id": image.id, "digest": image.manifest.digest})
    else:
        print(f"{oci} holds {image.manifest.digest}")


def prune(
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="Remove what was last used before this: 12h, 30d, 2w.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Remove the least recently used, down to this: 20GB.")
    ] = None,
    images: Annotated[
        list[str] | None,
        Option("--image", metavar="NAME", help="First drop this built image from the cache and the engine."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Name what would go, and remove nothing.")] = False,
    engine: EngineChoice = None,
    as_json: AsJson = False,
) -> None:
    context = Context(engine)
    age = parse_age(older_than) if older_than is not None else None
    size = parse_size(max_size) if max_size is not None else None
    dropping = [tag for name in images or () for tag in drop_image(name, context, dry_run=dry_run)]
    pruned = pruning.prune(context.store, age, size, dry_run, dropping)
    in_engine = [*dropping, *remove_abandoned_tags(context.engine_if_present, dry_run)]
    if as_json:
        print_json(asdict(pruned) | {"in_engine": in_engine})
        return
    if dry_run:
        for name in dict.fromkeys((*in_engine, *pruned.tags, *pruned.paths)):
            print(name)
    verb = "Would free" if dry_run else "Freed"
    print(f"{verb} {format_size(pruned.freed)}; {format_size(pruned.kept)} stays in the cache.")


def build_options(building: Building, signatures: Signatures, probing: ProbeOptions) -> Options:
    if building.cache_from == "":
        raise BadInput("--cache-from is empty", "Name a repository, such as ghcr.io/acme/gpu.")
    if building.cache_from is None and signatures != Signatures():
        raise BadInput(
            "there is no --cache-from whose signatures to check",
            "Pass --cache-from REGISTRY/REPO too. A parent's key goes in the spec's `extends_key`.",
        )
    locked, refresh_os, load, cache_from = building
    options = Options(locked, refresh_os=refresh_os, probing=probing, load=load)
    if cache_from is None:
        return options
    # A build after an edit is mostly imports, and needs none of these.
    from imgbuild.publish import RegistryCache, find_repository
    from imgbuild.publish.signing import find_trust

    return replace(options, cache_from=RegistryCache(find_repository(cache_from), find_trust(*signatures)))


def parse_age(text: str) -> timedelta:
    return timedelta(seconds=_parse(text, _SECONDS, "an age", "12h, 30d or 2w"))


def parse_size(text: str) -> int:
    return _parse(text, _BYTES, "a size", "500MB or 20GB")


def _parse(text: str, units: Mapping[str, int], what: str, examples: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if match is None or match[2] not in units or (units is _SECONDS and len(match[1]) > 7):
        raise BadInput(f"{text!r} is not {what}", f"Write it as {examples}.")
    return int(float(match[1]) * units[match[2]])


def print_checks(result: Results, *, brief: bool = False) -> None:
    """Print the table of checks, and whether the GPU checks ran."""
    print(table(result.to_json(), brief=brief))
    if getattr(result, "emulated", False):
        print("These checks ran under emulation, and the receipt says so.")


def _print_built(built: Built, engine: Engine | None, verbose: bool) -> None:
    stack, tag = built.recipe.stack, built.recipe.tag
    frameworks = [f"{name} {version}" for name, version in stack.frameworks.items()]
    versions = [f"CUDA {stack.cuda}", f"cuDNN {stack.cudnn or 'none'}", f"Python {stack.python}", *frameworks]
    print(f"Built {tag}" + (f", which is published as {built.published}" if built.published else ""))
    print_table(
        [
            ("ID", built.image.id),
            ("Size", f"{format_size(built.size)} compressed, in {len(built.image.layers)} layers"),
            ("Versions", ", ".join(versions)),
            ("Driver", f"{stack.driver} or newer"),
        ],
        indent="  ",
    )
    print()
    if built.receipt is None:
        print("No probe ran, and neither did the GPU checks. `imgbuild probe` runs them.")
    else:
        print_checks(built.receipt, brief=not verbose)
    if built.exit_code == 0:
        print(f"\nRun it:\n  imgbuild run {built.recipe.spec.typed} -- python")
    if built.exit_code == 0 and not built.loaded:
        print("That puts it into the engine, which does not have it yet.")
    elif built.exit_code == 0 and engine:
        gpu = ["--gpus", "all"] if engine.name == "docker" else ["--device", "nvidia.com/gpu=all"]
        print(f"or, on a host with a GPU:\n  {shlex.join([*engine.cli(), 'run', '--rm', '-it', *gpu, tag])}")


def _print_repair(repaired: Repaired) -> None:
    path = os.path.relpath(repaired.built.recipe.spec.path)
    if repaired.added:
        print(f"\nRepaired. Added to {path}:\n{spec_lines(repaired.added)}")
    elif repaired.tried:
        lines = "".join(f"\n  {line}" for line in repaired.tried)
        print(f"\nNothing fixed the imports, so {path} and its lock are as they were. Tried:{lines}")
        if repaired.advice:
            print(f"\n{repaired.advice}")
    elif repaired.built.exit_code:
        print("\nNo import failed, so there is nothing that --repair can fix.")


def _outcome_json(name: str, outcome: Built | ImgbuildError) -> dict[str, object]:
    if isinstance(outcome, Built):
        return outcome.to_json()
    check = Check(id="build", status="failed", summary=outcome.message, remedy=outcome.remedy)
    return {"name": name, "status": "failed", "gpu": "not-run", "checks": [check.model_dump()]}


def _print_outcomes(outcomes: Mapping[str, Built | ImgbuildError], verbose: bool) -> None:
    rows = [("IMAGE", "SIZE", "PROBES", "GPU", "")]
    for name, outcome in outcomes.items():
        if isinstance(outcome, ImgbuildError):
            rows.append((name, "-", "not built", "not-run", outcome.message.splitlines()[0]))
        elif outcome.receipt is None:
            rows.append((name, format_size(outcome.size), "not-run", "not-run", ""))
        else:
            if verbose or any(check.status in ("failed", "warning") for check in outcome.receipt.checks):
                print(f"{name}:")
                print_checks(outcome.receipt, brief=not verbose)
                print()
            rows.append((name, format_size(outcome.size), outcome.receipt.status, outcome.receipt.gpu, ""))
    print_table(rows)

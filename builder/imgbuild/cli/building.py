"""The commands render, fetch, build, run, export and prune."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli.options import (
    AllOption,
    Ca,
    CacheFrom,
    EngineOption,
    GpusOption,
    Identity,
    Issuer,
    JsonOption,
    Key,
    Load,
    Locked,
    RefreshOs,
    SpecArgument,
    SpecsArgument,
    TimeoutOption,
    cache_source,
    chosen_specs,
    probe_options,
)
from imgbuild.cli.output import print_json
from imgbuild.errors import BadInput, ImgbuildError

if TYPE_CHECKING:
    from imgbuild.build.pipeline import Built

commands = typer.Typer()

Platform = Annotated[
    str | None, typer.Option(help="One of the spec's platforms. The default is linux/amd64, on every host.")
]


@commands.command()
def render(
    name: SpecArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The default is build/NAME.")
    ] = None,
    locked: Locked = False,
    platform: Platform = None,
    as_json: JsonOption = False,
) -> None:
    """Write a build context that plain `docker build` accepts."""
    from imgbuild.image.folders import write_context
    from imgbuild.image.render import render_context
    from imgbuild.solve.update import ensure_lock
    from imgbuild.spec.loading import load_spec

    spec = load_spec(name)
    files = render_context(spec, ensure_lock(spec, locked=locked), platform=platform)
    folder = output or Path("build", spec.name)
    write_context(files, folder)
    if as_json:
        print_json({"name": spec.name, "context": str(folder), "files": sorted(files)})
    else:
        print(folder)


@commands.command()
def fetch(
    names: SpecsArgument = None,
    everything: AllOption = False,
    locked: Locked = False,
    refresh_os: RefreshOs = False,
    platform: Platform = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fill the cache, for `build --offline`."""
    from imgbuild.build.pipeline import Options, fetch_inputs
    from imgbuild.context import Context
    from imgbuild.host.cache import cache_dir

    specs = chosen_specs(names, everything)
    options = Options(locked=locked, refresh_os=refresh_os, platform=platform)
    context = Context(engine)
    fetched = [fetch_inputs(spec, context, options).spec.name for spec in specs]
    if as_json:
        print_json({"cache": str(cache_dir()), "names": fetched})
    else:
        print(f"{cache_dir()} has all that `imgbuild build --offline` needs for {', '.join(fetched)}.")


@commands.command()
def build(
    names: SpecsArgument = None,
    everything: AllOption = False,
    locked: Locked = False,
    no_probe: Annotated[bool, typer.Option("--no-probe", help="Skip the probes.")] = False,
    offline: Annotated[bool, typer.Option("--offline", help="Use only the cache.")] = False,
    refresh_os: RefreshOs = False,
    repair: Annotated[
        bool,
        typer.Option(
            "--repair", help="If an import fails, find constraints that mend it and add them to the spec."
        ),
    ] = False,
    platform: Platform = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
    gpus: GpusOption = None,
    timeout: TimeoutOption = None,
    load: Load = None,
    cache_from: CacheFrom = None,
    key: Key = None,
    identity: Identity = None,
    issuer: Issuer = None,
    ca: Ca = None,
) -> None:
    """Lock if needed, build, and probe."""
    from imgbuild.build.pipeline import Options, build_image, build_images
    from imgbuild.cli.summaries import outcome_json, print_built, print_outcomes, print_repaired
    from imgbuild.context import Context
    from imgbuild.repair import repair_image

    specs = chosen_specs(names, everything)
    options = Options(
        locked,
        offline,
        refresh_os,
        not no_probe,
        platform,
        probing=probe_options(gpus, timeout),
        load=load,
        cache_from=cache_source(cache_from, key, identity, issuer, ca),
    )
    context = Context(engine, offline=offline)
    outcomes: dict[str, Built | ImgbuildError]
    if repair:
        if len(specs) > 1 or everything:
            raise BadInput("--repair edits one spec at a time", "Name the spec whose import fails.")
        repaired = repair_image(specs[0], context, options)
        outcomes = {specs[0].name: repaired.built}
        print_json(repaired.to_json()) if as_json else print_repaired(repaired, context.found_engine)
    elif len(specs) == 1 and not everything:
        built = build_image(specs[0], context, options)
        outcomes = {specs[0].name: built}
        if as_json:
            print_json(built.to_json())
        else:
            print_built(built, context.found_engine)
    else:
        outcomes = build_images(specs, context, options)
        if as_json:
            print_json([outcome_json(name, outcome) for name, outcome in outcomes.items()])
        else:
            print_outcomes(outcomes)
    raise typer.Exit(max((outcome.exit_code for outcome in outcomes.values()), default=0))


@commands.command()
def run(
    name: SpecArgument,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- CMD...", help="The default is the image's own.")
    ] = None,
    volumes: Annotated[
        list[str] | None,
        typer.Option("--volume", "-v", metavar="HOST:PATH", help="Mount a folder or a file."),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable, or pass yours on."),
    ] = None,
    env_files: Annotated[
        list[Path] | None, typer.Option("--env-file", help="Set a file's variables.")
    ] = None,
    ports: Annotated[
        list[str] | None, typer.Option("--publish", "-p", metavar="HOST:PORT", help="Publish a port.")
    ] = None,
    user: Annotated[
        str | None, typer.Option("--user", "-u", help="NAME or UID, with :GROUP if you like.")
    ] = None,
    workdir: Annotated[str | None, typer.Option("--workdir", "-w", help="The folder to start in.")] = None,
    shm_size: Annotated[str | None, typer.Option(help="The size of /dev/shm. The default is 16g.")] = None,
    platform: Platform = None,
    engine: EngineOption = None,
    gpus: GpusOption = None,
    network: Annotated[
        str | None, typer.Option(help="As Docker's: none, or host, which opens every port of the command.")
    ] = None,
) -> None:
    """Run a command in the built image, with the GPU if there is one."""
    from imgbuild.build.built import run_image
    from imgbuild.context import Context
    from imgbuild.engine.attaching import RunOptions
    from imgbuild.engine.gpus import chosen_gpus
    from imgbuild.spec.loading import load_spec

    options = RunOptions(
        tuple(volumes or ()),
        tuple(env or ()),
        tuple(env_files or ()),
        tuple(ports or ()),
        user,
        workdir,
        shm_size,
        chosen_gpus(gpus),
        network,
    )
    raise typer.Exit(run_image(load_spec(name), Context(engine), command or [], platform, options))


@commands.command()
def export(
    name: SpecArgument,
    oci: Annotated[Path, typer.Option(metavar="DIR", help="An empty folder, or an OCI layout to add to.")],
    platform: Platform = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the built image as an OCI layout."""
    from imgbuild.build.built import export_image
    from imgbuild.context import Context
    from imgbuild.spec.loading import load_spec

    image = export_image(load_spec(name), Context(engine), oci, platform)
    if as_json:
        print_json({"layout": str(oci), "image_id": image.id, "digest": image.manifest.digest})
    else:
        print(f"{oci} holds {image.manifest.digest}")


@commands.command()
def prune(
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove what was last used before this: 12h, 30d, 2w.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least recently used, down to this: 20GB.")
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--image", metavar="NAME", help="First drop this built image from the cache and the engine."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Name what would go, and remove nothing.")
    ] = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Free space in the cache. With no limit, all goes that no built image needs."""
    from dataclasses import asdict

    from imgbuild.build.built import drop_image
    from imgbuild.cli.quantities import parse_age, parse_size
    from imgbuild.context import Context
    from imgbuild.engine.discovery import existing_engine
    from imgbuild.engine.temporary import remove_abandoned_tags
    from imgbuild.host.progress import format_size
    from imgbuild.oci import pruning

    age = parse_age(older_than) if older_than is not None else None
    size = parse_size(max_size) if max_size is not None else None
    dropping = [tag for name in images or () for tag in drop_image(name, Context(engine), dry_run=dry_run)]
    pruned = pruning.prune(age, size, dry_run, dropping)
    in_engine = [*dropping, *remove_abandoned_tags(lambda: existing_engine(engine), dry_run)]
    if as_json:
        print_json(asdict(pruned) | {"in_engine": in_engine})
        return
    if dry_run:
        for name in dict.fromkeys((*in_engine, *pruned.tags, *pruned.paths)):
            print(name)
    verb = "Would free" if dry_run else "Freed"
    print(f"{verb} {format_size(pruned.freed)}; {format_size(pruned.kept)} stays in the cache.")

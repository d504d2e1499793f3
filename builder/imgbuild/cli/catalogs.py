"""The commands bake, matrix and catalog."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from imgbuild.cli.options import JsonOption
from imgbuild.cli.output import print_json
from imgbuild.errors import BadInput
from imgbuild.host.progress import say
from imgbuild.host.settings import read_settings

commands = typer.Typer()


@commands.command()
def bake(
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit 1 if a file would change.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write bake.hcl and contexts/ here, for `docker buildx bake`."""
    from imgbuild.project.bake import check_bake, write_bake
    from imgbuild.spec.loading import project_specs

    targets = (check_bake if check else write_bake)(project_specs(), Path())
    if as_json:
        print_json({"targets": targets})
    else:
        print(
            f"bake.hcl and contexts/ {'are up to date' if check else 'are written'}: {len(targets)} targets"
        )


@commands.command()
def matrix(
    changed_since: Annotated[
        str | None,
        typer.Option(metavar="REV", help="Only images whose inputs differ from this git revision."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Indent the JSON, which is otherwise one line.")
    ] = False,
    runners: Annotated[
        str, typer.Option(metavar="LIST", help="The GPUs that there are runners for, such as sm_75,sm_120.")
    ] = "",
) -> None:
    """Print a CI matrix of the images to build."""
    from imgbuild.project.bake import ci_matrix
    from imgbuild.spec.loading import project_specs

    offered = [name for name in runners.split(",") if name.strip()]
    print(json.dumps(ci_matrix(project_specs(), changed_since, offered), indent=2 if as_json else None))


@commands.command()
def catalog(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Gets catalog.md and index.html.")
    ] = Path("catalog"),
    repository: Annotated[
        str | None,
        typer.Option(
            metavar="REGISTRY/REPO", help="Read sizes and receipts there. Default: IMGBUILD_REPOSITORY."
        ),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Also read images that were built here.")] = False,
    into: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Only put the table in this Markdown file, at its markers."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="With --into: exit 1 if the table is stale.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the entries, and write no page.")] = False,
) -> None:
    """Write the catalog as a Markdown table and an HTML page."""
    from imgbuild.project.catalog import catalog_entries, update_table, write_catalog
    from imgbuild.publish.names import find_repository
    from imgbuild.spec.loading import project_specs

    if check and not into:
        raise BadInput("--check needs --into", "Name the Markdown file that holds the table.")
    named = repository or read_settings().repository
    entries = catalog_entries(project_specs(), find_repository(named) if named else None, local=local)
    if into:
        update_table(entries, into, check=check)
        say(f"The table in {into} is up to date.")
    if as_json:
        print_json([asdict(entry) for entry in entries])
    elif not into:
        print(*write_catalog(entries, output), sep="\n")

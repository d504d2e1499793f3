"""The commands list, new and schema."""

from typing import Annotated

import typer

from imgbuild.cli.options import JsonOption, complete_names
from imgbuild.cli.output import print_json, print_specs

commands = typer.Typer()


@commands.command("list")
def list_images(as_json: JsonOption = False) -> None:
    """List the images in ./images and in the shipped catalog."""
    print_specs(as_json)


@commands.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new image's name.")],
    parent: Annotated[
        str,
        typer.Option("--from", metavar="SPEC", help="The image to extend.", autocompletion=complete_names),
    ],
    as_json: JsonOption = False,
) -> None:
    """Start a fork of an image, in ./images."""
    from imgbuild.spec import new_spec

    path = new_spec(name, parent)
    if as_json:
        print_json({"name": path.stem, "path": str(path)})
    else:
        print(f"Wrote images/{path.name}. Edit it, then run: imgbuild build {path.stem}")


@commands.command()
def schema(as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True) -> None:
    """Print the JSON Schema of a spec, for editors."""
    from imgbuild.spec import json_schema

    print_json(json_schema())

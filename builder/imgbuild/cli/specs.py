"""The commands list, new, init and schema."""

import os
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
    from imgbuild.spec.loading import new_spec

    path = new_spec(name, parent)
    if as_json:
        print_json({"name": path.stem, "path": str(path)})
    else:
        print(f"Wrote images/{path.name}. Edit it, then run: imgbuild build {path.stem}")


@commands.command()
def init(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The default is the project's name.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write images/NAME.yaml for the project in this folder."""
    from imgbuild.project.init import init_spec

    done = init_spec(name)
    if as_json:
        about = {"name": done.path.stem, "path": str(done.path), "extends": done.extends, "read": done.read}
        print_json(about | {"written": list(map(str, done.written)), "not_carried_over": done.left})
        return
    written = ", ".join(os.path.relpath(path) for path in done.written)
    print(f"Read {', '.join(done.read)}.\nWrote {written}{f', on {done.extends}' if done.extends else ''}.")
    if done.left:
        print("\n  ".join(["Not carried over:", *done.left]))
    print(f"Now run: imgbuild build {done.path.stem}")


@commands.command()
def schema(as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True) -> None:
    """Print the JSON Schema of a spec, for editors."""
    from imgbuild.spec.document import json_schema

    print_json(json_schema())

"""The commands that need no solver, and so start quickly: list and new."""

from typing import Annotated

from typer import Argument, Option

from imgbuild.cli.options import AsJson, complete_names, parents, print_json, print_table
from imgbuild.spec.finding import spec_summaries
from imgbuild.spec.loading import new_spec


def list_images(as_json: AsJson = False) -> None:
    summaries = spec_summaries()
    if as_json:
        print_json([{"name": s.name, "description": s.description, "path": str(s.path)} for s in summaries])
    else:
        print_table([("NAME", "DESCRIPTION"), *((s.name, s.description) for s in summaries)])


def new(
    name: Annotated[str, Argument(metavar="NAME", help="The new image's name.")],
    parent: Annotated[
        str, Option("--from", metavar="SPEC|REF", help="The image to extend.", autocompletion=complete_names)
    ],
    as_json: AsJson = False,
) -> None:
    path = new_spec(name, parent, parents())
    if as_json:
        print_json({"name": path.stem, "path": str(path)})
    else:
        print(f"Wrote images/{path.name}. Edit it, then run: imgbuild build {path.stem}")

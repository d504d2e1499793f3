"""The table of commands, in the order of the pipeline."""

from typing import Annotated

import typer

import imgbuild
from imgbuild.cli import building, catalogs, locking, probing, publishing, security, specs

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for group in (specs, locking, building, probing, publishing, security, catalogs):
    app.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"imgbuild {imgbuild.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Solve, build, probe and publish GPU base images."""

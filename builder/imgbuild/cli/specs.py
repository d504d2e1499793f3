"""The commands list, new and schema."""

import typer

commands = typer.Typer()

"""The commands lock and show."""

import typer

commands = typer.Typer()

"""The commands probe, audit and doctor."""

import typer

commands = typer.Typer()

"""The commands publish, verify and pull."""

import typer

commands = typer.Typer()

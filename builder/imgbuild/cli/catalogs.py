"""The commands bake, matrix and catalog."""

import typer

commands = typer.Typer()

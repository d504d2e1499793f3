"""The commands render, fetch, build, run, export and prune."""

import typer

commands = typer.Typer()

"""The options that say where a probe runs, which `probe` and `publish` share."""

from pathlib import Path
from typing import Annotated

import typer

On = Annotated[
    str | None,
    typer.Option("--on", metavar="kubernetes|slurm|ssh://HOST", help="Probe there, and attach the receipts."),
]
Context = Annotated[str | None, typer.Option("--context", help="The kubeconfig's context.")]
Namespace = Annotated[str | None, typer.Option("--namespace", help="The namespace for the Jobs.")]
Patch = Annotated[
    Path | None,
    typer.Option(
        "--patch", metavar="FILE", help="Tolerations, a runtime class or pull secrets for the pods."
    ),
]
Srun = Annotated[list[str] | None, typer.Option("--srun", metavar="OPTIONS", help="More options for srun.")]
Wait = Annotated[
    float | None,
    typer.Option(
        "--wait", metavar="SECONDS", min=1, max=604800, help="How long a job may take to start (30 minutes)."
    ),
]

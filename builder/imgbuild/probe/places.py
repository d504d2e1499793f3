"""Reads `--on`."""

from imgbuild.engine.gpus import ALL
from imgbuild.errors import BadInput
from imgbuild.probe.kubernetes import Kubernetes
from imgbuild.probe.remote import Place, PlaceOptions
from imgbuild.probe.slurm import Slurm
from imgbuild.probe.ssh import Ssh


def find_place(on: str | None, options: PlaceOptions) -> Place | None:
    """Return the place, or None for this machine's engine. Another place's options are refused."""
    kind = "ssh" if on and on.startswith("ssh://") else on
    if on == "ssh" or kind not in (None, "kubernetes", "slurm", "ssh"):
        raise BadInput(f"--on is {on!r}", "Write kubernetes, slurm or ssh://HOST.")
    owners = {"context": "kubernetes", "namespace": "kubernetes", "patch": "kubernetes", "srun": "slurm"}
    for name, owner in owners.items():
        if getattr(options, name) and kind != owner:
            raise BadInput(f"--{name} is for --on {owner}", "Pass that too, or leave it out.")
    if kind in ("kubernetes", "slurm") and options.probing.devices not in (None, ALL):
        raise BadInput(f"with --on {kind} the scheduler chooses the GPU", "Leave out --gpus.")
    if on is None:
        return None
    return Ssh(on, options) if kind == "ssh" else Slurm(options) if kind == "slurm" else Kubernetes(options)

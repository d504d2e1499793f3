"""Runs the probe where the GPUs are: on Kubernetes, under Slurm, or over SSH."""

from imgbuild.remote.model import Place, PlaceOptions, Target
from imgbuild.remote.places import find_place

__all__ = ["Place", "PlaceOptions", "Target", "find_place"]
